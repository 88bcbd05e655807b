#pragma once

#include "ir/dialects/Attn.h"

// Determines where a tensor is provably 0, so that a tile can be skipped or left unmasked.
namespace attnc {

/// Whether a tensor is 0 wherever the logits are masked.
bool isZeroWhereMasked(mlir::Value tensor);

/// Whether `logits` is 0 or masked past the end of `axis`, given that out-of-bounds loads return 0.
bool isZeroOutOfBounds(char axis, mlir::Value logits);

} // namespace attnc
