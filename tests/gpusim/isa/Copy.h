#pragma once

#include "isa/Decoder.h"

namespace gpusim {

/// Writes a piece to shared memory, with `fill` repeated where it has no source.
void deliver(Block& block, const CopyPiece& piece, uint64_t fill = 0);

/// Decodes what follows `cp.async.bulk` or `cp.reduce.async.bulk`.
void decodeBulkCopy(Decoder& d);

} // namespace gpusim
