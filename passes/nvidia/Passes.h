#pragma once

#include "ir/kernel/Schedule.h"

#include "mlir/IR/BuiltinOps.h"

// Each pass is documented in the file of the same name. passes/Pipeline.cpp defines their order.
namespace attnc {

mlir::LogicalResult rescaleF16Underflow(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult promoteToSharedMemory(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult deferLaneReductions(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult scheduleTiles(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult pipelineCpAsync(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult specializeWarps(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult pipelineMma(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult reorderAsyncMma(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult allocateSharedMemory(mlir::ModuleOp, const Schedule&);
mlir::LogicalResult distribute(mlir::ModuleOp, const Schedule&);

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerWarpgroup = 4;

} // namespace attnc
