#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Builders.h"

namespace attnc {

/// An integer value whose operators build `arith` ops at a builder's insertion point, folding
/// constants. Division and remainder require non-negative operands.
class IntValue {
public:
  IntValue() = default;
  IntValue(mlir::ImplicitLocOpBuilder& builder, mlir::Value value)
      : builder(&builder), value(value) {}

  operator mlir::Value() const { return value; }
  /// A constant of this value's type.
  IntValue like(int64_t constant) const;
  IntValue toI64() const;
  IntValue toI32() const;
  /// The high and low words of an unsigned product.
  std::array<IntValue, 2> multiplyWide(int64_t factor) const;
  IntValue select(IntValue ifTrue, IntValue ifFalse) const;
  /// Names the defining op in the generated code, unless it already has a name.
  IntValue named(const llvm::Twine& name) const;

#define ATTNC_INT_OPERATOR(name)                                                                   \
  IntValue name(IntValue other) const;                                                             \
  IntValue name(int64_t other) const { return name(like(other)); }
  ATTNC_INT_OPERATOR(operator+)
  ATTNC_INT_OPERATOR(operator-)
  ATTNC_INT_OPERATOR(operator*)
  ATTNC_INT_OPERATOR(operator/)
  ATTNC_INT_OPERATOR(operator%)
  ATTNC_INT_OPERATOR(operator&)
  ATTNC_INT_OPERATOR(operator^)
  ATTNC_INT_OPERATOR(operator<)
  ATTNC_INT_OPERATOR(equals)
  ATTNC_INT_OPERATOR(min)
  ATTNC_INT_OPERATOR(max)
#undef ATTNC_INT_OPERATOR

  IntValue ceilDiv(int64_t divisor) const { return (*this + (divisor - 1)) / divisor; }

private:
  mlir::ImplicitLocOpBuilder* builder = nullptr;
  mlir::Value value;
};

/// A builder with shorthands for scalars and structured control flow.
class IrBuilder : public mlir::ImplicitLocOpBuilder {
public:
  /// Inserts before `op`, with its location.
  explicit IrBuilder(mlir::Operation* op) : ImplicitLocOpBuilder(op->getLoc(), op) {}

  IntValue operator()(mlir::Value value) { return {*this, value}; }
  IntValue i32(int64_t value);
  IntValue i64(int64_t value);
  mlir::Value real(mlir::Type type, double value);
  mlir::Location named(const llvm::Twine& name);

  /// Builds a loop with step 1. `body` takes the induction variable and the loop-carried values,
  /// and returns their next values.
  mlir::scf::ForOp
  loop(mlir::Value begin, mlir::Value end, mlir::ValueRange initial,
       llvm::function_ref<llvm::SmallVector<mlir::Value>(IntValue, mlir::ValueRange)> body);
  mlir::scf::ForOp loop(mlir::Value begin, mlir::Value end,
                        llvm::function_ref<void(IntValue)> body);
  void when(mlir::Value condition, llvm::function_ref<void()> buildThen,
            llvm::function_ref<void()> buildElse = nullptr);
};

/// An `attn` tensor of zeros.
mlir::Value buildZeroTensor(IrBuilder& builder, mlir::Location name, mlir::Type type);

/// Returns the name of `location`, or `fallback` if it is not a `NameLoc`.
llvm::StringRef nameOf(mlir::Location location, llvm::StringRef fallback = "");

/// Returns the ops of type `Op` under `root` in post-order. The IR may be modified while iterating
/// over the result.
template <typename Op> llvm::SmallVector<Op> collect(mlir::Operation* root) {
  llvm::SmallVector<Op> found;
  root->walk([&](Op op) { found.push_back(op); });
  return found;
}

/// Whether `root` and its nested ops have only scalar operands and results.
bool isScalarOnly(mlir::Operation* root);

/// Stable partition: moves the `items` that satisfy `predicate` to the end.
template <typename Item, typename Predicate>
void stableMoveToEnd(llvm::MutableArrayRef<Item> items, Predicate predicate) {
  const auto matching = llvm::filter_to_vector(items, predicate);
  llvm::copy(matching, llvm::remove_if(items, predicate));
}

/// Returns the backward slice of `values`, restricted to the ops directly in `block`, in block
/// order.
llvm::SmallVector<mlir::Operation*> collectBackwardSlice(mlir::ValueRange values,
                                                         mlir::Block* block);

/// Whether `value` is `source`, or is computed from it within `block`.
bool dependsOn(mlir::Value value, mlir::Value source, mlir::Block* block);

/// Whether the map body `region` multiplies `argument` by an independent factor, which may be 0.
/// Accepts maps of both dialects.
bool isLinearIn(mlir::Block& region, unsigned argument);

/// Whether the map body `region` yields 0 when `argument` is 0.
bool isZeroPreserving(mlir::Block& region, unsigned argument);

/// If `region` only multiplies its single argument by a scalar defined outside it, returns that
/// scalar. Otherwise returns null.
mlir::Value getScaleFactor(mlir::Block& region);

/// Runs common subexpression elimination and dead code elimination on `root`.
void simplify(mlir::Operation* root);

} // namespace attnc
