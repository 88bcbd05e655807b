// attnc's C++20 interface. See docs/c-api.md.
//
// Every function is thread-safe and reports failure with the exception types in errors.hpp.
#pragma once

#include "attnc.h"
#include "errors.hpp"

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace attnc {

enum class Dtype { F16, BF16, F32, F64 };

/// The dtype of a named tensor.
enum class TensorType { Bool, F16, BF16, F32, F64, I32, I64 };

/// The position of the diagonal: j = i, or j = i + kv_len - q_len.
enum class Align { TopLeft, BottomRight };

/// Bool: true keeps the key. Additive: the value is added to the score.
enum class MaskKind { Bool, Additive };

/// The number of keys before and after the diagonal that a query attends to. An unset side is
/// unbounded.
struct Window {
  std::optional<int64_t> left{};
  std::optional<int64_t> right{};

  bool operator==(const Window&) const = default;
};

/// Describes an attention variant; see docs/spec.md. Unset fields are inferred from each call's
/// tensors.
struct ATTNC_API Spec {
  std::optional<Dtype> dtype{};
  /// These five are only a sample shape, for random inputs and `emit`. A call may differ.
  std::optional<int64_t> batch{};
  std::optional<int64_t> heads{};
  std::optional<int64_t> kvHeads{};
  std::optional<int64_t> qLen{};
  std::optional<int64_t> kvLen{};
  std::optional<int64_t> headDim{};
  std::optional<int64_t> vHeadDim{};
  std::optional<double> scale{}; ///< 1/sqrt(head_dim) if empty.
  bool causal = false;
  std::optional<Align> align{}; ///< Required if there is a diagonal and the lengths differ.
  Window window{};
  std::optional<MaskKind> mask{};
  double dropout = 0;             ///< The probability that a weight is dropped.
  std::optional<uint64_t> seed{}; ///< For calls that provide no random state.
  bool deterministic = false;     ///< Makes the GPU backward bitwise reproducible; other calls are.
  double softcap = 0;             ///< Scores become softcap * tanh(s / softcap), unless it is 0.
  std::string score{};            ///< The score modifier: an expression for the new score.
  std::string keep{};             ///< The mask predicate: false masks out the key.
  /// The named tensors that calls must provide. If empty, calls may provide any.
  std::map<std::string, TensorType, std::less<>> tensors{};
  std::optional<int64_t> pageSize{}; ///< Keys per page, with a `page_table`.
  bool batchInvariant = false;       ///< A row's result is bitwise independent of the other rows.

  /// Reads a JSON object in which every key is optional, and null means absent.
  static Spec parse(std::string_view json);
  /// Reads a spec file, which must set `dtype`, `heads` and `head_dim`.
  static Spec load(const std::string& path);

  std::string toJson() const;
  /// Returns this spec with every size filled in. Requires `dtype` and `headDim`.
  Spec withSampleShape() const;

  bool operator==(const Spec&) const = default;
};

ATTNC_API std::string_view nameOf(Dtype dtype);
ATTNC_API DLDataType dataTypeOf(Dtype dtype);
ATTNC_API DLDataType dataTypeOf(TensorType type);
inline constexpr DLDataType kBoolDataType{ATTNC_DL_BOOL, 8, 1};

/// The RNG state that determines the dropout mask.
struct RandomState {
  uint64_t seed = 0;
  uint64_t offset = 0;
  /// Set both or neither. They point to memory on the tensors' device and are read when the kernel
  /// runs, so replays of a graph can differ. The state is then (*seedAt, *offsetAt + offset).
  const uint64_t* seedAt = nullptr;
  const uint64_t* offsetAt = nullptr;

  bool operator==(const RandomState&) const = default;
};

/// See `attnc_named_tensor`.
using NamedTensor = attnc_named_tensor;
using NamedTensors = std::span<const NamedTensor>;

/// Tensors have rank 4, or all omit batch, or batch and heads. Null strides mean row-major.
struct ForwardArgs {
  const DLTensor* q = nullptr; ///< (batch, heads, q_len, head_dim)
  const DLTensor* k = nullptr; ///< (batch, kv_heads, kv_len, head_dim)
  const DLTensor* v = nullptr; ///< (batch, kv_heads, kv_len, v_head_dim)
  /// Optional. Bool, f32 or q's dtype. Broadcasts from the right to (batch, heads, q_len, kv_len).
  const DLTensor* mask = nullptr;
  const DLTensor* out = nullptr; ///< (batch, heads, q_len, v_head_dim), with any strides. Written.
  void* stream = nullptr;        ///< A CUstream or cudaStream_t. Null is the default stream.
  const DLTensor* lse = nullptr; ///< Optional. (batch, heads, q_len), with any strides. Written.
  const DLTensor* statistics = nullptr; ///< Optional. Written, for the backward.
  std::optional<RandomState> random{};  ///< If empty, the spec's seed, or else a random one.
  NamedTensors tensors{};
  /// On the tensors' device, 16-byte aligned; need not be initialized. If it is null and its size
  /// is 0, attnc allocates the workspace.
  void* workspace = nullptr;
  int64_t workspaceBytes = 0;
};

struct BackwardArgs {
  /// The inputs and outputs of the forward call.
  const DLTensor* q = nullptr;
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  const DLTensor* mask = nullptr;
  const DLTensor* out = nullptr;
  const DLTensor* statistics = nullptr;
  std::optional<RandomState> random{}; ///< Needed with dropout, unless the spec has a seed.
  const DLTensor* dOut = nullptr;      ///< Like out, with any strides.
  const DLTensor* dLse = nullptr;      ///< Optional. Like lse, with any strides.
  /// Each is optional and has its input's shape and dtype, with any strides. Overwritten.
  const DLTensor* dQ = nullptr;
  const DLTensor* dK = nullptr;
  const DLTensor* dV = nullptr;
  const DLTensor* dMask = nullptr; ///< Only for an additive mask.
  void* workspace = nullptr;       ///< As in the forward.
  int64_t workspaceBytes = 0;
  void* stream = nullptr;
  NamedTensors tensors{}; ///< The same as in the forward call.
  /// Gradients of floating-point `tensors`, by name. Dense and row-major. Overwritten.
  NamedTensors gradients{};
};

/// The forward-mode derivative. A tangent that is omitted is zero.
struct JvpArgs {
  /// The inputs and outputs of the forward call.
  const DLTensor* q = nullptr;
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  const DLTensor* mask = nullptr;
  NamedTensors tensors{};
  const DLTensor* out = nullptr;
  const DLTensor* statistics = nullptr;
  std::optional<RandomState> random{}; ///< Needed with dropout, unless the spec has a seed.
  /// Each has its input's shape and dtype, with any strides.
  const DLTensor* tQ = nullptr;
  const DLTensor* tK = nullptr;
  const DLTensor* tV = nullptr;
  const DLTensor* tMask = nullptr; ///< Only for an additive mask.
  NamedTensors tangents{};         ///< Of floating-point `tensors`, by name. Dense and row-major.
  const DLTensor* tOut = nullptr;  ///< Like out, with any strides. Written.
  const DLTensor* tLse = nullptr;  ///< Optional. Like lse, with any strides. Written.
  void* workspace = nullptr;       ///< As in the forward.
  int64_t workspaceBytes = 0;
  void* stream = nullptr;
};

/// The metadata of a dense tensor, without storage.
struct Layout {
  DLDataType dtype{};
  int ndim = 0;
  std::array<int64_t, ATTNC_MAX_RANK> shape{};
  std::array<int64_t, ATTNC_MAX_RANK> strides{}; ///< In elements.
  int64_t bytes = 0;

  /// The result points into this object.
  DLTensor view(void* data, DLDevice device = {kDLCPU, 0}) & {
    return {data, device, ndim, dtype, shape.data(), strides.data(), 0};
  }
};

/// Checks the inputs and describes the output to allocate: dense, in q's dimension order.
/// Ignores `args.out` and all data pointers.
ATTNC_API Layout outputLayout(const Spec& spec, const ForwardArgs& args);

/// The output tensors of a call.
enum class Result {
  Out,
  Lse,        ///< f32, or f64 for f64.
  Statistics, ///< Opaque. Must have exactly this layout and be 16-byte aligned.
  DQ,         ///< A gradient has its input's shape, dtype and dimension order.
  DK,
  DV,
  DMask,
};

/// Like `outputLayout`, for any result.
ATTNC_API Layout resultLayout(const Spec& spec, const ForwardArgs& args, Result result);

/// Likewise, for the gradient of "q", "k", "v", "mask" or one of `args.tensors`.
ATTNC_API Layout gradientLayout(const Spec& spec, const ForwardArgs& args, std::string_view input);

/// Computes attention on the tensors' device, compiling a kernel on a cache miss. On the CPU it
/// returns when `out` is written. On a GPU it returns once the work is queued on `stream`.
/// Returns the random state that it used, for the backward.
ATTNC_API RandomState forward(const Spec& spec, const ForwardArgs& args);

/// Returns the workspace size for `args` at the current thread count. May compile a kernel. Data
/// pointers are inspected only for alignment, so they may be null.
ATTNC_API int64_t workspaceBytes(const Spec& spec, const ForwardArgs& args);
ATTNC_API int64_t workspaceBytes(const Spec& spec, const BackwardArgs& args);
ATTNC_API int64_t workspaceBytes(const Spec& spec, const JvpArgs& args);

/// Computes the gradients that `args` has tensors for. Synchronizes like `forward`.
ATTNC_API void backward(const Spec& spec, const BackwardArgs& args);

/// Computes the tangent of the output. Synchronizes like `forward`.
ATTNC_API void jvp(const Spec& spec, const JvpArgs& args);

/// Sets `keep`, a bool tensor on the CPU, to true where dropout keeps a weight. It is the slice of
/// (batch, heads, q_len, kv_len) that starts at `origin`. `random` must hold values, not addresses;
/// if it is empty, the spec's seed is used.
ATTNC_API void dropoutMask(const Spec& spec, const std::optional<RandomState>& random,
                           const DLTensor* keep,
                           const std::array<int64_t, ATTNC_MAX_RANK>& origin = {});

enum class Direction { Forward, Backward, Jvp };

struct Support {
  std::string reason{}; ///< Why it is unsupported. Empty if supported.

  explicit operator bool() const { return reason.empty(); }
};

/// `target` is "cpu", "cuda", "cuda:N" or an architecture such as "sm_90a". Compiles nothing.
ATTNC_API Support supports(const Spec& spec, std::string_view target,
                           Direction direction = Direction::Forward);

/// Returns the spec's kernel as text, for dense tensors of the sample shape, at `stage`: "attn",
/// "tile", then "nv", "cuda" and "ptx" for a GPU or "vector" and "llvm" for the CPU.
ATTNC_API std::string emit(const Spec& spec, std::string_view target, std::string_view stage,
                           Direction direction = Direction::Forward);

/// Per-process counters.
struct Stats {
  int64_t compiles = 0;
  int64_t cacheHits = 0; ///< Calls that found their kernel in memory, on disk or in a bundle.
  int64_t diskHits = 0;  ///< The subset of those hits served from disk.
  int64_t launches = 0;
  int64_t bundleHits = 0; ///< The subset of cache hits served from a bundle.
};

ATTNC_API Stats stats();

/// The maximum thread count of a CPU call, including the calling thread. Setting 0 restores the
/// default: ATTNC_NUM_THREADS, or else every core that the process may run on.
ATTNC_API int threads();
ATTNC_API void setThreads(int count);

/// The instruction set of CPU kernels: "portable", "avx2", "avx512" or "avx512_bf16".
ATTNC_API std::string_view cpuLevel();

/// The detected system configuration. Each `...Problem` is an error message, or empty.
struct SystemInfo {
  struct Gpu {
    std::string name;
    std::string target; ///< Such as "sm_90a".
    int multiprocessors = 0;
  };

  std::string buildId;
  std::string cacheDirectory;
  std::string cacheProblem;
  std::string nvrtcVersion;
  std::string nvrtcPath;
  std::string nvrtcProblem;
  std::string driverVersion; ///< The newest CUDA release that the driver supports.
  std::string driverProblem;
  std::vector<Gpu> gpus;
};

/// Initialises the CUDA driver, if there is one.
ATTNC_API SystemInfo systemInfo();

inline std::string_view version() { return attnc_version(); }

} // namespace attnc
