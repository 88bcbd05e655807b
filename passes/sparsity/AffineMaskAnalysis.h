#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

namespace attnc {

/// perTile * tile + perPosition . (row, column) + constant + sum of coefficient * value
struct AffineConstraint {
  int64_t perTile = 0;
  std::array<int64_t, 2> perPosition{};
  int64_t constant = 0;
  /// Loop-invariant (value, coefficient) terms. A value may be defined inside the loop or a region.
  llvm::SmallVector<std::pair<mlir::Value, int64_t>> invariants;

  /// Adds `coefficient * value`. Fails if `value` is not affine in the tile index and the position.
  bool add(mlir::Value value, int64_t coefficient, mlir::scf::ForOp loop);
};

/// Returns an affine function that is >= 0 exactly where `mask` keeps an element, if one exists.
std::optional<AffineConstraint> getAffineConstraint(tile::MaskOp mask, mlir::scf::ForOp loop);

/// Records on the grid whether work tile cost increases or decreases with its last index, if
/// `constraint` depends on that index.
void annotateCostOrder(const AffineConstraint& constraint, mlir::scf::ForOp loop);

} // namespace attnc
