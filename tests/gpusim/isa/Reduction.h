#pragma once

#include "isa/Decoder.h"

namespace gpusim {

/// Takes the operation of an atom, red, redux or bulk reduce, such as `.add`.
BulkStore::Reducer takeReducer(Decoder& d);

} // namespace gpusim
