#pragma once

// The error types are public.
#include "include/attnc/errors.hpp"
