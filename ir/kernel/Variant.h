#pragma once

#include "ir/expression/Expression.h"

#include <compare>
#include <optional>
#include <vector>

namespace attnc {

enum class DataType { Bool, F16, BF16, F32, F64, I32, I64 };

constexpr int getByteWidth(DataType element) {
  switch (element) {
  case DataType::Bool: return 1;
  case DataType::F16:
  case DataType::BF16: return 2;
  case DataType::F32:
  case DataType::I32: return 4;
  case DataType::F64:
  case DataType::I64: return 8;
  }
  return 0;
}

/// The layout properties that a kernel may assume. Each class implies the preceding ones. Dims of
/// size 1 are ignored, and their strides are passed as 0.
enum class LayoutClass {
  Strided,    ///< Any strides, and an element-aligned base.
  Contiguous, ///< The last dim has stride 1.
  /// The tensor is not empty. Its base and other strides are multiples of 16 bytes, in [0, 2^40).
  /// The row stride is nonzero.
  Aligned,
};

struct MaskOperand {
  DataType element = DataType::Bool; ///< Bool masks out keys. Other types are added to the scores.
  /// Alignment depends on the sequence length, so only a mask that TMA would load is classified as
  /// Aligned.
  LayoutClass layout = LayoutClass::Strided;
  bool perQuery = true; ///< False when all queries share one row.

  auto operator<=>(const MaskOperand&) const = default;
};

/// The source of the dropout seed and offset.
enum class Dropout {
  None,
  Immediate,
  InMemory, ///< GPU only: read from device memory when the kernel runs.
};

/// The axes that the gradient of an additive mask retains. It is reduced over the other axes.
struct MaskGradient {
  bool batch = true;
  bool heads = true; ///< Both g and r.
  bool queries = true;
  bool keys = true;

  auto operator<=>(const MaskGradient&) const = default;
};

/// The tensors that a backward call accesses in addition to the forward tensors. A gradient whose
/// field is empty or false is not computed; at least one gradient is computed.
struct Backward {
  LayoutClass dOut = LayoutClass::Aligned;
  std::optional<LayoutClass> dQ{}, dK{}, dV{};
  std::optional<MaskGradient> dMask{};
  bool deterministic = false; ///< CPU kernels are always deterministic.
  bool dSinks = false;

  auto operator<=>(const Backward&) const = default;
};

/// The tangents that a forward-mode call reads. At least one is present.
struct Tangents {
  std::optional<LayoutClass> q{}, k{}, v{};
  bool mask = false;
  bool sinks = false;
  LayoutClass out = LayoutClass::Aligned; ///< The layout of the output tangent.

  auto operator<=>(const Tangents&) const = default;
};

/// A captured tensor, which an expression indexes. It is not empty. Its element count and the
/// offset between any two of its elements are below 2^31.
struct Table {
  DataType element = DataType::F32; ///< F64 only if q is F64.
  int rank = 0;
  /// The backward pass writes its gradient, or the forward-mode call reads its tangent. Float
  /// dtypes only. On a GPU, that gradient is nondeterministic.
  bool derivative = false;

  auto operator<=>(const Table&) const = default;
};

/// Describes a batch of variable-length sequences.
struct Ragged {
  bool queryOffsets = false;
  bool keyOffsets = false; ///< Requires `queryOffsets`. Both exclude a mask tensor.
  bool keyLengths = false;
  int pageSize = 0; ///< If nonzero, requires `keyLengths`; excludes `keyOffsets` and derivatives.
  bool bottomRight = false;

  auto operator<=>(const Ragged&) const = default;
};

/// The maximum size with an expression or a ragged batch, so that the sum of a few sizes fits in 32
/// bits.
inline constexpr int64_t kMaxExpressionAxisSize = int64_t{1} << 28;

/// The compile-time properties of a call. Everything else is passed as named launch parameters,
/// over the axes b (batch), g (KV head), r (query head within its group), i (query), j (key), d
/// (head dim) and e (value head dim):
///
///     size.b size.g size.r size.i size.j    each at most 2^30; only size.j may be 0
///     q[b,g,r,i,d] k[b,g,j,d] v[b,g,j,e]    a tensor's name gives its address, and NAME.AXIS,
///     mask[b,g,r,i,j] out[b,g,r,i,e]        such as k.j, its stride in elements
///     scale                                 a float
///     band.low band.high                    query i attends to key j if low <= j - i <= high;
///                                           both are in [-size.i, size.j]
///
/// These are f32, or f64 for f64:
///
///     top[b,g,r,i] log_total[b,g,r,i]       the saved statistics; their layout is Aligned
///     lse[b,g,r,i] d_lse[b,g,r,i]           log-sum-exp and its gradient; any strides
///
/// With dropout (see Philox.h):
///
///     dropout.seed dropout.offset           the offset is added to the in-memory offset, if any
///     dropout.seed_at dropout.offset_at     addresses of two 64-bit integers, if InMemory
///     dropout.threshold                     in [0, 65536]; a smaller random value drops the weight
///     dropout.scale                         1 / (1 - p), or 0 if p is 1
///
/// The backward pass reads `out` and the statistics. No size is 0, and gradients are overwritten:
///
///     d_out d_q d_k d_v                     shaped and typed like their tensors
///     d_mask                                of the mask's type, with any strides
///     d_sinks                               like `sinks`, with any strides
///     d_tensorN                             dtype and shape of captured tensor N; dense, row-major
///
/// A forward-mode call reads the same forward tensors as the backward pass. No size is 0:
///
///     t_q t_k t_v t_mask t_sinks            shaped and typed like their tensors; the last two may
///                                           have any strides
///     t_tensorN                             dtype and shape of captured tensor N; dense, row-major
///     t_out t_lse                           outputs; t_lse has any strides, and requires `lse`
///
/// Any call may have:
///
///     workspace                             an address; its size is `Artifact::workspaceBytes`
///     softcap                               a positive float
///     sinks[g,r]                            a logit for each head, with any strides
///     diagonal                              the key position on query 0's diagonal
///     tensorN                               the address of captured tensor N, from 0
///     tensorN.sizeM tensorN.strideM         of its dim M, from 0
///     tensorN.count                         the product of its sizes
///     fold.queries fold.members             see `packGqa`
///
/// A ragged batch has these arrays of i32, whose last stride is 1. An invalid value gives NaN.
/// Its `diagonal` is 0, and the window is relative to each sequence's diagonal, within +-2^29.
///
///     q_offsets kv_offsets                  size.b + 1 offsets. Sequence b spans entries b to
///                                           b + 1, in tensors whose stride along b is unused and
///                                           whose total length is size.i or size.j
///     kv_lens                               size.b lengths
///     page_table                            size.b rows of size.j / pageSize page ids
///
/// With `page_table`, k.b and v.b are the strides between pages, and there are two more scalars:
///
///     page_table.b                          the row stride of `page_table`
///     pages                                 the page count of k and v
struct Variant {
  DataType element = DataType::F32;
  int headDim = 0;
  int valueDim = 0;
  bool hasLeftWindowBound = false;  ///< The attention window has a left bound.
  bool hasRightWindowBound = false; ///< Causal masking or the window sets a right bound.
  std::optional<MaskOperand> mask;
  LayoutClass q = LayoutClass::Aligned;
  LayoutClass k = LayoutClass::Aligned;
  LayoutClass v = LayoutClass::Aligned;
  LayoutClass out = LayoutClass::Aligned;
  Dropout dropout = Dropout::None;
  bool statistics = false; ///< Softmax statistics are saved. Always true with a derivative.
  bool lse = false;        ///< The forward writes `lse`, and the backward reads `d_lse`.
  std::optional<Backward> backward{};
  bool needsAccumulatorPromotion = false; ///< See `requiresAccumulatorPromotion`.
  bool softcap = false;
  std::optional<DataType> sinks{};
  Program score{}; ///< The score modifier, of float type.
  Program keep{};  ///< The mask predicate, of bool type.
  std::vector<Table> tables{};
  std::optional<Ragged> ragged{};
  /// GQA packing: a group's query heads are packed along axis i, so that they share each KV tile.
  /// size.r is 1, and row x is query x % fold.queries of head x / fold.queries in the group.
  /// `sinks` keeps its unpacked g and r axes. Only for a forward pass without dropout, statistics
  /// or `queryOffsets`.
  bool packGqa = false;
  /// Each output row depends, bitwise, only on its own query, keys and values.
  bool batchInvariant = false;
  std::optional<Tangents> tangents{}; ///< Mutually exclusive with `backward`.

  auto operator<=>(const Variant&) const = default;
};

} // namespace attnc
