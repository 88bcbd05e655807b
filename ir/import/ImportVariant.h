#pragma once

#include "ir/kernel/Variant.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace attnc {

/// Imports `variant` into the `attn` dialect: contract, map, masks, softmax, dropout, contract. For
/// a backward pass, it also declares the requested gradients and the saved forward results.
mlir::OwningOpRef<mlir::ModuleOp> importVariant(mlir::MLIRContext& context, const Variant& variant);

} // namespace attnc
