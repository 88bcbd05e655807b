#pragma once

#include "include/attnc/attnc.hpp"
#include "ir/expression/Parser.h"
#include "ir/kernel/Variant.h"

namespace attnc {

/// The maximum batch size, head count or length. Kernels use 32-bit indices and add two lengths.
inline constexpr int64_t kMaxSize = int64_t{1} << 30;

/// Throws InputError for a value out of range. Cheap enough to run on every call.
void validate(const Spec& spec);

/// Tensor names with built-in semantics.
inline constexpr std::string_view kSinks = "sinks";
inline constexpr std::string_view kQueryOffsets = "q_offsets";
inline constexpr std::string_view kKeyOffsets = "kv_offsets";
inline constexpr std::string_view kKeyLengths = "kv_lens";
inline constexpr std::string_view kPageTable = "page_table";
inline constexpr std::array kRaggedNames{kQueryOffsets, kKeyOffsets, kKeyLengths, kPageTable};

/// The maximum number of named tensors per call, including those that no expression uses.
inline constexpr size_t kMaxNamedTensors = 64;

/// Throws InputError unless a named tensor may have this name and dtype.
void checkNamedTensor(std::string_view name, DataType dtype);

/// The type of a tensor's elements in an expression.
constexpr Expression::Type typeOf(DataType dtype) {
  using enum Expression::Type;
  if (dtype == DataType::Bool) return Bool;
  return dtype == DataType::I32 || dtype == DataType::I64 ? IntValue : Real;
}

constexpr bool isFloatType(DataType dtype) { return typeOf(dtype) == Expression::Type::Real; }

/// Parses the expressions of `spec` against the tensors in `spec.tensors`. Throws InputError.
Programs parseSpecExpressions(const Spec& spec);

/// Throws InputError if the spec has no `align` but needs one. `lengths` are q_len and kv_len, or
/// nullopt if they vary per sequence.
void checkAlign(const Spec& spec, bool usesDiagonal,
                std::optional<std::pair<int64_t, int64_t>> lengths);

constexpr DataType elementOf(TensorType type) { return static_cast<DataType>(type); }
static_assert(elementOf(TensorType::I64) == DataType::I64);
const char* nameOf(DataType dtype);
DataType elementOf(Dtype dtype);
DLDataType dataTypeOf(DataType dtype);

} // namespace attnc
