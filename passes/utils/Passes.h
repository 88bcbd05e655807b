#pragma once

#include "ir/kernel/Schedule.h"

#include "mlir/IR/BuiltinOps.h"

// The target-neutral passes. Each is described in the file of its name, and Pipeline.cpp gives
// their order.
namespace attnc {

mlir::LogicalResult foldScale(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult reverseModeAutodiff(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult forwardModeAutodiff(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult rematerialize(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult hoistScalars(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult partitionKernels(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult tileProgram(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult onlineSoftmax(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult buildBlockMask(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult specializeMasks(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult splitKv(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult decomposeToMaps(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult linearizeGrid(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult splitMaskedLoops(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult fuseMaps(mlir::ModuleOp, const Schedule&);

} // namespace attnc
