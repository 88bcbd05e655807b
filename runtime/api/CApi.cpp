// The C API: each function wraps a C++ function and translates exceptions to status codes.
#include "include/attnc/deploy.hpp"
#include "support/OutOfMemory.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <cstring>

struct attnc_spec {
  attnc::Spec spec;
};

namespace {

using attnc::fail;
using attnc::InputError;

/// Has a fixed size, so that an out-of-memory error can be reported without allocating.
thread_local std::array<char, 4096> lastError;

attnc_status setLastError(attnc_status status, const char* message) noexcept {
  std::strncpy(lastError.data(), message, lastError.size() - 1);
  return status;
}

template <typename Body> attnc_status translateExceptions(Body body) {
  try {
    body();
    return ATTNC_OK;
  } catch (const attnc::UnsupportedError& error) {
    return setLastError(ATTNC_UNSUPPORTED, error.what());
  } catch (const InputError& error) {
    return setLastError(ATTNC_INVALID_INPUT, error.what());
  } catch (const attnc::SystemError& error) {
    return setLastError(ATTNC_SYSTEM_ERROR, error.what());
  } catch (const std::system_error& error) {
    return setLastError(ATTNC_SYSTEM_ERROR, error.what());
  } catch (const attnc::OutOfMemoryError& error) {
    return setLastError(ATTNC_SYSTEM_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return setLastError(ATTNC_SYSTEM_ERROR, "out of memory");
  } catch (const std::exception& error) {
    return setLastError(ATTNC_INTERNAL_ERROR, error.what());
  }
}

template <typename T> T* requireNonNull(T* pointer, const char* name) {
  if (!pointer) fail<InputError>(name, " is null");
  return pointer;
}

/// `minSize` is the size of the struct in the first release.
template <typename T> T& checkStructSize(T* record, const char* name, size_t minSize) {
  constexpr size_t maxSize = 4096;
  if (requireNonNull(record, name)->size < minSize || record->size > maxSize)
    fail<InputError>(name, "->size is ", record->size, ", but must be the struct's size, ",
                     sizeof(T));
  return *record;
}

/// Returns a copy of `provided` in which the fields that the caller's release lacks are zero.
template <typename T> T copyArguments(const T* provided, size_t minSize) {
  const size_t size = checkStructSize(provided, "args", minSize).size;
  // A program built against a later release is accepted unless it sets a newer field.
  const auto* bytes = reinterpret_cast<const char*>(provided);
  if (size > sizeof(T) && std::any_of(bytes + sizeof(T), bytes + size, std::identity()))
    fail<attnc::UnsupportedError>("args sets fields that attnc ", attnc_version(),
                                  " does not have");
  T args{};
  std::memcpy(&args, provided, std::min(size, sizeof args));
  return args;
}

attnc_forward_args copyArguments(const attnc_forward_args* provided) {
  return copyArguments(provided, offsetof(attnc_forward_args, stream) + sizeof(void*));
}

std::optional<attnc::RandomState> convertRandomState(const attnc_random_state* state) {
  if (!state) return std::nullopt;
  return attnc::RandomState{state->seed, state->offset, state->seed_at, state->offset_at};
}

attnc::NamedTensors makeNamedTensors(const attnc_named_tensor* first, size_t count,
                                     const char* name) {
  return {count ? requireNonNull(first, name) : nullptr, count};
}

attnc::ForwardArgs convertForwardArgs(const attnc_forward_args& args) {
  return {.q = args.q,
          .k = args.k,
          .v = args.v,
          .mask = args.mask,
          .out = args.out,
          .stream = args.stream,
          .lse = args.lse,
          .statistics = args.statistics,
          .random = convertRandomState(args.random),
          .tensors = makeNamedTensors(args.tensors, args.tensor_count, "tensors"),
          .workspace = args.workspace,
          .workspaceBytes = args.workspace_bytes};
}

attnc::BackwardArgs convertBackwardArgs(const attnc_backward_args* provided) {
  const auto args = copyArguments(provided, offsetof(attnc_backward_args, stream) + sizeof(void*));
  return {.q = args.q,
          .k = args.k,
          .v = args.v,
          .mask = args.mask,
          .out = args.out,
          .statistics = args.statistics,
          .random = convertRandomState(args.random),
          .dOut = args.d_out,
          .dLse = args.d_lse,
          .dQ = args.d_q,
          .dK = args.d_k,
          .dV = args.d_v,
          .dMask = args.d_mask,
          .workspace = args.workspace,
          .workspaceBytes = args.workspace_bytes,
          .stream = args.stream,
          .tensors = makeNamedTensors(args.tensors, args.tensor_count, "tensors"),
          .gradients = makeNamedTensors(args.gradients, args.gradient_count, "gradients")};
}

attnc::JvpArgs convertJvpArgs(const attnc_jvp_args* provided) {
  const auto args = copyArguments(provided, offsetof(attnc_jvp_args, stream) + sizeof(void*));
  return {.q = args.q,
          .k = args.k,
          .v = args.v,
          .mask = args.mask,
          .tensors = makeNamedTensors(args.tensors, args.tensor_count, "tensors"),
          .out = args.out,
          .statistics = args.statistics,
          .random = convertRandomState(args.random),
          .tQ = args.t_q,
          .tK = args.t_k,
          .tV = args.t_v,
          .tMask = args.t_mask,
          .tangents = makeNamedTensors(args.tangents, args.tangent_count, "tangents"),
          .tOut = args.t_out,
          .tLse = args.t_lse,
          .workspace = args.workspace,
          .workspaceBytes = args.workspace_bytes,
          .stream = args.stream};
}

attnc_status writeLayout(attnc_layout* layout, auto getLayout) {
  return translateExceptions([&] {
    auto& output =
        checkStructSize(layout, "layout", offsetof(attnc_layout, bytes) + sizeof(int64_t));
    const attnc::Layout dense = getLayout();
    output.dtype = dense.dtype;
    output.ndim = dense.ndim;
    std::ranges::copy(dense.shape, output.shape);
    std::ranges::copy(dense.strides, output.strides);
    output.bytes = dense.bytes;
  });
}

attnc_status queryWorkspaceBytes(const attnc_spec* spec, int64_t* bytes, auto getArgs) {
  return translateExceptions([&] {
    int64_t& result = *requireNonNull(bytes, "bytes");
    result = attnc::workspaceBytes(requireNonNull(spec, "spec")->spec, getArgs());
  });
}

attnc_status querySupport(const attnc_spec* spec, const char* target, attnc::Direction direction) {
  return translateExceptions([&] {
    const auto support = attnc::supports(requireNonNull(spec, "spec")->spec,
                                         requireNonNull(target, "target"), direction);
    if (!support) throw attnc::UnsupportedError(support.reason);
  });
}

} // namespace

const char* attnc_last_error() { return lastError.data(); }

const char* attnc_version() { return ATTNC_VERSION; }

attnc_status attnc_spec_create(const char* json, attnc_spec** spec) {
  return translateExceptions([&] {
    *requireNonNull(spec, "spec") = nullptr;
    *spec = new attnc_spec{attnc::Spec::parse(requireNonNull(json, "json"))};
  });
}

void attnc_spec_destroy(attnc_spec* spec) { delete spec; }

attnc_status attnc_supports(const attnc_spec* spec, const char* target) {
  return querySupport(spec, target, attnc::Direction::Forward);
}

attnc_status attnc_supports_backward(const attnc_spec* spec, const char* target) {
  return querySupport(spec, target, attnc::Direction::Backward);
}

attnc_status attnc_supports_jvp(const attnc_spec* spec, const char* target) {
  return querySupport(spec, target, attnc::Direction::Jvp);
}

attnc_status attnc_output_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                 attnc_layout* layout) {
  return attnc_result_layout(spec, args, ATTNC_OUT, layout);
}

attnc_status attnc_result_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                 attnc_result result, attnc_layout* layout) {
  return writeLayout(layout, [&] {
    return attnc::resultLayout(requireNonNull(spec, "spec")->spec,
                               convertForwardArgs(copyArguments(args)),
                               static_cast<attnc::Result>(result));
  });
}

attnc_status attnc_gradient_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                   const char* input, attnc_layout* layout) {
  return writeLayout(layout, [&] {
    return attnc::gradientLayout(requireNonNull(spec, "spec")->spec,
                                 convertForwardArgs(copyArguments(args)),
                                 requireNonNull(input, "input"));
  });
}

attnc_status attnc_forward(const attnc_spec* spec, const attnc_forward_args* args) {
  return translateExceptions([&] {
    const attnc_forward_args provided = copyArguments(args);
    const auto usedState =
        attnc::forward(requireNonNull(spec, "spec")->spec, convertForwardArgs(provided));
    if (provided.random_used)
      *provided.random_used = {usedState.seed, usedState.offset, usedState.seedAt,
                               usedState.offsetAt};
  });
}

attnc_status attnc_workspace_bytes(const attnc_spec* spec, const attnc_backward_args* args,
                                   int64_t* bytes) {
  return queryWorkspaceBytes(spec, bytes, [&] { return convertBackwardArgs(args); });
}

attnc_status attnc_forward_workspace_bytes(const attnc_spec* spec, const attnc_forward_args* args,
                                           int64_t* bytes) {
  return queryWorkspaceBytes(spec, bytes, [&] { return convertForwardArgs(copyArguments(args)); });
}

attnc_status attnc_jvp_workspace_bytes(const attnc_spec* spec, const attnc_jvp_args* args,
                                       int64_t* bytes) {
  return queryWorkspaceBytes(spec, bytes, [&] { return convertJvpArgs(args); });
}

attnc_status attnc_jvp(const attnc_spec* spec, const attnc_jvp_args* args) {
  return translateExceptions(
      [&] { attnc::jvp(requireNonNull(spec, "spec")->spec, convertJvpArgs(args)); });
}

attnc_status attnc_backward(const attnc_spec* spec, const attnc_backward_args* args) {
  return translateExceptions(
      [&] { attnc::backward(requireNonNull(spec, "spec")->spec, convertBackwardArgs(args)); });
}

attnc_status attnc_dropout_mask(const attnc_spec* spec, const attnc_random_state* random,
                                const DLTensor* keep, const int64_t* origin) {
  return translateExceptions([&] {
    std::array<int64_t, ATTNC_MAX_RANK> first{};
    if (origin) std::copy_n(origin, first.size(), first.begin());
    attnc::dropoutMask(requireNonNull(spec, "spec")->spec, convertRandomState(random), keep, first);
  });
}

attnc_status attnc_get_stats(attnc_stats* stats) {
  return translateExceptions([&] {
    auto& result =
        checkStructSize(stats, "stats", offsetof(attnc_stats, bundle_hits) + sizeof(int64_t));
    const attnc::Stats counts = attnc::stats();
    result.compiles = counts.compiles;
    result.cache_hits = counts.cacheHits;
    result.disk_hits = counts.diskHits;
    result.launches = counts.launches;
    result.bundle_hits = counts.bundleHits;
  });
}

int32_t attnc_get_threads() {
  int32_t count = 0;
  translateExceptions([&] { count = attnc::threads(); });
  return count;
}

attnc_status attnc_set_threads(int32_t count) {
  return translateExceptions([&] { attnc::setThreads(count); });
}

attnc_status attnc_load_bundle(const char* path) {
  return translateExceptions([&] { attnc::loadBundle(requireNonNull(path, "path")); });
}

attnc_status attnc_tune(const attnc_spec* spec, const attnc_tune_args* provided) {
  return translateExceptions([&] {
    const auto args = copyArguments(provided, offsetof(attnc_tune_args, context) + sizeof(void*));
    attnc::TuneOptions options{.device = args.device ? args.device : "",
                               .backward = args.backward != 0};
    if (args.budget_seconds != 0) options.budgetSeconds = args.budget_seconds;
    const attnc_forward_args tensors =
        args.inputs ? copyArguments(args.inputs) : attnc_forward_args{};
    const auto inputs = convertForwardArgs(tensors);
    if (args.inputs) options.inputs = &inputs;
    options.progress = [&](const attnc::Tuned& tuned) {
      const attnc_tuned report{sizeof report,
                               tuned.kernel.c_str(),
                               tuned.defaultSchedule.c_str(),
                               tuned.bestSchedule.c_str(),
                               tuned.defaultSeconds,
                               tuned.bestSeconds,
                               tuned.candidates,
                               tuned.tried,
                               tuned.rejected,
                               tuned.record.c_str()};
      return !args.progress || args.progress(&report, args.context);
    };
    attnc::tune(requireNonNull(spec, "spec")->spec, options);
  });
}
