#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace attnc::attn {
class MapOp;
class MaskOp;
class ProgramOp;
} // namespace attnc::attn

#include "ir/dialects/Attn.dialect-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Attn.typedef-decls.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Attn.op-decls.inc"

namespace attnc::attn {

/// Marks an op of a user expression: a target must not approximate it, and integer overflow wraps.
inline constexpr llvm::StringLiteral kExact = "attn.exact";

inline llvm::StringRef getAxes(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getAxes();
}
inline mlir::Type elementOf(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getElementType();
}

inline TensorType makeTensorType(llvm::StringRef axes, mlir::Type elementType) {
  return TensorType::get(elementType.getContext(), axes, elementType);
}

/// Returns the elements of `axes` that are not in `others`.
std::string without(llvm::StringRef axes, llvm::StringRef others);

/// Returns the reduction axes of a contraction or a reduction.
inline std::string getReductionAxes(mlir::Operation* reduction) {
  return without(getAxes(reduction->getOperand(0)), getAxes(reduction->getResult(0)));
}

/// Builds an `attn.map` whose region yields `body` applied to the elements of `inputs`.
mlir::Value buildMap(mlir::OpBuilder& builder, mlir::Location loc, mlir::Type resultType,
                     mlir::ValueRange inputs,
                     llvm::function_ref<mlir::Value(mlir::ValueRange)> body);

} // namespace attnc::attn
