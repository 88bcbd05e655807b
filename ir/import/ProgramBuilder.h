#pragma once

#include "ir/dialects/Attn.h"
#include "ir/kernel/Variant.h"

namespace attnc {

/// Builds the ops of a variant's `attn.program`.
class ProgramBuilder : public mlir::ImplicitLocOpBuilder {
public:
  /// Creates the `attn.program` in `module`, and sets the insertion point to its body.
  ProgramBuilder(mlir::ModuleOp module, const Variant& variant);

  /// Returns a location whose name is preserved through every pass, into the generated CUDA.
  mlir::Location getNameLocation(const llvm::Twine& name);
  mlir::Type getElementType(DataType dtype);
  mlir::Value buildInteger(int64_t value, unsigned bits = 32);
  mlir::Value buildFloat(double value);
  /// Whether the inputs are 16-bit, so that functions of a score may be approximated.
  bool allowsApproximateMath() const { return getByteWidth(variant.element) == 2; }

  // These insert before the map or mask that is being built, if there is one.
  mlir::Value buildParameter(const llvm::Twine& key, mlir::Type type, bool indirect = false);
  mlir::Value buildInput(const llvm::Twine& key, llvm::StringRef axes, mlir::Type storedType,
                         mlir::Type valueType, LayoutClass layout);
  /// Captured tensor `tensorIndex`, flattened to one axis. Floats are extended to `computeType`.
  mlir::Value buildCapturedTensor(const llvm::Twine& key, int tensorIndex);
  mlir::Value buildGather(mlir::Value tensor, mlir::Value offsets, mlir::Value indices,
                          bool diagonal);
  /// `body` returns the value to yield. Its calls to `getInputElement` register the map's inputs.
  mlir::Value buildMap(const llvm::Twine& name, llvm::StringRef axes,
                       llvm::function_ref<mlir::Value()> body);
  attn::MaskOp buildMask(mlir::Value scores, llvm::function_ref<mlir::Value()> predicate);

  // Valid only in the body of a map or mask whose axes include those that the result varies along.
  mlir::Value getInputElement(mlir::Value tensor);
  mlir::Value buildIndex(char axis);
  mlir::Value buildHeadIndex();
  mlir::Value buildHeadInGroup();
  mlir::Value buildQueryIndex();
  mlir::Value buildQueryLength();
  mlir::Value buildKvLength();
  /// The offset that a ragged batch adds to the parameters `diagonal`, `band.low` and `band.high`,
  /// or null if there is none.
  mlir::Value buildDiagonalOffset();

  const Variant& variant;
  const mlir::Type computeType;

private:
  struct Body {
    std::unique_ptr<mlir::Block> block = std::make_unique<mlir::Block>();
    llvm::SmallVector<mlir::Value> inputs{};
    mlir::Type yieldType{};
  };

  Body buildBody(llvm::function_ref<mlir::Value()> body);
  template <typename Op, typename... Arguments> Op createInProgram(Arguments&&... arguments);
  mlir::Value buildUnpackedIndex(llvm::StringRef name, bool isHeadIndex);

  mlir::Block* programBlock = nullptr;
  Body* currentBody = nullptr;
};

} // namespace attnc
