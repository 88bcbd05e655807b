#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace attnc {

/// Prints distributed kernels as CUDA C++ that includes no headers. A kernel's parameters are its
/// `tile.parameter` and `nv.tensor_map` ops, in order.
std::string printCuda(mlir::ModuleOp module);

} // namespace attnc
