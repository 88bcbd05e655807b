#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

namespace attnc {

/// Returns the scalar that the region of `op`, a map or a mask, yields.
mlir::Value getYieldedValue(mlir::Operation* op);

/// Returns the input tile for the region argument `scalar`, or null if `scalar` is not an argument
/// of a map or a mask.
mlir::Value getSourceTile(mlir::Value scalar);

/// The dependencies of `values`, which are defined in or before `loop`. A tile value represents its
/// elements.
struct Dependencies {
  Dependencies(mlir::scf::ForOp loop, mlir::ValueRange values);

  /// Whether the values are the same for all elements and iterations, and depend on no tile.
  bool isInvariant() const {
    return !usesInductionVar && !variesAlong[0] && !variesAlong[1] && loads.empty() &&
           !hasOpaqueTile;
  }

  llvm::SetVector<mlir::Value> indices; ///< Grid indices and enclosing loops' induction variables.
  /// For each of `indices` that is used only as a batch index of loads, the views' strides along
  /// it.
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Value>> batchStrides;
  bool usesInductionVar = false;     ///< The induction variable of `loop`.
  std::array<bool, 2> variesAlong{}; ///< Dependence on the row and on the column.
  llvm::SmallVector<tile::LoadOp> loads;
  bool hasOpaqueTile = false; ///< Depends on any other tile, such as a matmul result.
};

/// Clones the backward slice of a value at the builder's insertion point. A map's region argument
/// is cloned as the element of its input at `position`.
class SliceCloner {
public:
  /// Clones into another kernel. `mapping` maps values to their existing copies there.
  SliceCloner(IrBuilder& builder, mlir::IRMapping mapping)
      : builder(&builder), mapping(std::move(mapping)) {}
  /// Clones just before `op`, reusing the values of its enclosing regions.
  SliceCloner(IrBuilder& builder, mlir::Operation* op) : builder(&builder), insertionPoint(op) {}

  mlir::Value operator()(mlir::Value value);
  IntValue cloneInteger(mlir::Value value) { return (*builder)((*this)(value)); }
  /// Returns a copy that maps `index` to `value`. No dependent of `index` may have been cloned yet.
  SliceCloner withMapping(mlir::Value index, mlir::Value value) const;

  std::array<mlir::Value, 2> position{};

private:
  bool isAvailable(mlir::Value value) const;

  IrBuilder* builder;
  mlir::IRMapping mapping;
  mlir::Operation* insertionPoint = nullptr;
};

} // namespace attnc
