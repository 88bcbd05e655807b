#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

namespace attnc {

/// Reserves `bytes` of the kernel's workspace and returns their 16-byte aligned address. The
/// insertion point must be in the kernel, before its grid and after any earlier reservation.
IntValue reserve(IrBuilder& builder, IntValue bytes);

} // namespace attnc
