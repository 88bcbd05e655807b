#pragma once

#include "ir/dialects/Tile.h"
#include "passes/cpu/vectorize/ScratchAllocator.h"

namespace attnc::cpu {

/// Fills a buffer with the tile's random values, using all eight outputs of each Philox call.
void lowerRandom(LoweringContext& context, tile::RandomOp random);

} // namespace attnc::cpu
