// attnc._torch: the kernels of the ops in attnc.torch, which take and return torch's tensors.

#include "../../ir/spec/StoredSpec.h"
#include "Gil.h"
#include "TorchHost.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <forward_list>

namespace attnc::torch {
namespace {

/// A SystemError or CompilerError from attnc, as distinct from invalid arguments or a torch error.
struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Runs `call` with the GIL released. Translates SystemError and CompilerError to Failure.
template <typename Call> auto callWithoutGil(Call call) {
  const python::GilRelease gilReleased;
  try {
    return call();
  } catch (const SystemError& error) {
    throw Failure(error.what());
  } catch (const CompilerError& error) {
    throw Failure(error.what());
  }
}

using Names = std::vector<std::string>;

/// Owns the DLTensor descriptors of one call.
class TensorViews {
public:
  const DLTensor* operator()(nb::handle tensor) {
    return tensor.is_none() ? nullptr : &views_.emplace_front(getTensorView(tensor));
  }

private:
  std::forward_list<DLTensor> views_;
};

/// At most one tensor per input, in the C++ API's form: q, k, v and mask, plus named tensors.
struct PerInputTensors {
  /// `name` must outlive this object.
  void set(const std::string& name, const DLTensor* tensor) {
    if (name == "q")
      q = tensor;
    else if (name == "k")
      k = tensor;
    else if (name == "v")
      v = tensor;
    else if (name == "mask")
      mask = tensor;
    else
      named.push_back({name.c_str(), tensor});
  }

  const DLTensor *q = nullptr, *k = nullptr, *v = nullptr, *mask = nullptr;
  std::vector<NamedTensor> named;
};

void checkNameCount(const Names& names, size_t tensorCount) {
  if (names.size() != tensorCount)
    throw InputError(std::to_string(names.size()) + " names are given for " +
                     std::to_string(tensorCount) + " tensors");
}

/// `random` holds the seed and the offset, which a GPU reads when the kernel runs.
std::optional<RandomState> parseRandomState(const DLTensor* random, const DLTensor& q) {
  if (!random) return std::nullopt;
  if (random->dtype.code != kDLInt || random->dtype.bits != 64 || random->ndim != 1 ||
      random->shape[0] != 2 || random->device.device_type != q.device.device_type ||
      random->device.device_id != q.device.device_id)
    throw InputError("random must hold two int64 on q's device: the seed and the offset");
  const auto* words = static_cast<const uint64_t*>(random->data);
  return {{.seedAt = words, .offsetAt = words + random->strides[0]}};
}

/// The leading arguments that all ops share.
class OpInputs {
public:
  OpInputs(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, nb::handle random,
           const Names& names, const std::vector<nb::handle>& tensors)
      : args{.q = view(q), .k = view(k), .v = view(v), .mask = view(mask)} {
    checkNameCount(names, tensors.size());
    for (size_t index = 0; index < names.size(); ++index)
      named_.push_back({names[index].c_str(), view(tensors[index])});
    args.tensors = named_;
    args.random = parseRandomState(view(random), *args.q);
  }

  /// Returns BackwardArgs or JvpArgs with the forward's inputs and results filled in.
  template <typename Args> Args createDerivativeArgs(nb::handle out, nb::handle statistics) {
    Args derived{.q = args.q, .k = args.k, .v = args.v, .mask = args.mask};
    derived.tensors = args.tensors;
    derived.random = args.random;
    derived.out = view(out);
    derived.statistics = view(statistics);
    return derived;
  }

  TensorViews view;
  ForwardArgs args;

private:
  std::vector<NamedTensor> named_;
};

/// Runs `call` on torch's current stream or intra-op thread pool.
template <typename Args, typename Call>
void launch(nb::handle q, const Spec& spec, Args args, Call call) {
  const DLDevice device = args.q->device;
  const IntraOpThreads threads;
  args.stream = getCurrentStream(device);
  // Use torch's allocator for the workspace only on a GPU. On the CPU it has no benefit, and
  // querying the size adds latency.
  nb::object workspace;
  if (device.device_type == kDLCUDA)
    args.workspaceBytes = callWithoutGil([&] { return workspaceBytes(spec, args); });
  if (const int64_t bytes = args.workspaceBytes) {
    workspace = allocateTensor(q, device, {{kDLUInt, 8, 1}, 1, {bytes}, {1}});
    args.workspace = getTensorView(workspace).data;
  }
  callWithoutGil([&] { call(spec, args); });
}

nb::object allocateResult(nb::handle q, const Spec& spec, const ForwardArgs& args, Result result,
                          bool isRequested = true) {
  return isRequested ? allocateTensor(q, args.q->device, resultLayout(spec, args, result))
                     : nb::none();
}

nb::tuple runForward(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, nb::handle random,
                     const Spec& spec, const Names& names, const std::vector<nb::handle>& tensors,
                     bool returnLse, bool returnStatistics) {
  OpInputs inputs(q, k, v, mask, random, names, tensors);
  ForwardArgs& args = inputs.args;
  const nb::object out = allocateResult(q, spec, args, Result::Out);
  const nb::object lse = allocateResult(q, spec, args, Result::Lse, returnLse);
  const nb::object statistics = allocateResult(q, spec, args, Result::Statistics, returnStatistics);
  args.out = inputs.view(out);
  args.lse = inputs.view(lse);
  args.statistics = inputs.view(statistics);
  launch(q, spec, args, forward);
  return nb::make_tuple(out, lse, statistics);
}

/// The fast path of the scaled_dot_product_attention replacement. Returns None if a tensor fails
/// `getViewIfMaterialized` or needs broadcasting.
nb::object forwardIfSimple(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                           const Spec& spec, bool enableGqa) {
  const auto query = getViewIfMaterialized(q), key = getViewIfMaterialized(k),
             value = getViewIfMaterialized(v);
  const auto bias = getViewIfMaterialized(mask);
  const auto hasFullBatch = [&](const std::optional<DLTensor>& tensor) {
    return tensor && tensor->ndim == ATTNC_MAX_RANK && tensor->shape[0] == query->shape[0];
  };
  if (!hasFullBatch(query) || !hasFullBatch(key) || !hasFullBatch(value) ||
      (!bias && !mask.is_none()) || key->shape[1] != value->shape[1] ||
      (!enableGqa && key->shape[1] != query->shape[1]))
    return nb::none();
  ForwardArgs args{.q = &*query, .k = &*key, .v = &*value, .mask = bias ? &*bias : nullptr};
  nb::object out = allocateResult(q, spec, args, Result::Out);
  const DLTensor view = getTensorView(out);
  args.out = &view;
  launch(q, spec, args, forward);
  return out;
}

nb::list runBackward(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, nb::handle random,
                     Spec spec, const Names& names, const std::vector<nb::handle>& tensors,
                     nb::handle out, nb::handle statistics, nb::handle dOut, nb::handle dLse,
                     const Names& wrt, bool deterministic) {
  spec.deterministic |= deterministic;
  OpInputs inputs(q, k, v, mask, random, names, tensors);
  nb::list results;
  PerInputTensors gradients;
  for (const std::string& name : wrt) {
    const nb::object result =
        allocateTensor(q, inputs.args.q->device, gradientLayout(spec, inputs.args, name));
    results.append(result);
    gradients.set(name, inputs.view(result));
  }
  auto args = inputs.createDerivativeArgs<BackwardArgs>(out, statistics);
  args.dOut = inputs.view(dOut);
  args.dLse = inputs.view(dLse);
  args.dQ = gradients.q;
  args.dK = gradients.k;
  args.dV = gradients.v;
  args.dMask = gradients.mask;
  args.gradients = gradients.named;
  launch(q, spec, args, backward);
  return results;
}

nb::tuple runTangent(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, nb::handle random,
                     const Spec& spec, const Names& names, const std::vector<nb::handle>& tensors,
                     nb::handle out, nb::handle statistics,
                     const std::vector<nb::handle>& inputTangents, bool returnLse,
                     const Names& wrt) {
  OpInputs inputs(q, k, v, mask, random, names, tensors);
  checkNameCount(wrt, inputTangents.size());
  PerInputTensors tangents;
  for (size_t index = 0; index < wrt.size(); ++index)
    tangents.set(wrt[index], inputs.view(inputTangents[index]));
  const nb::object tOut = allocateResult(q, spec, inputs.args, Result::Out);
  const nb::object tLse = allocateResult(q, spec, inputs.args, Result::Lse, returnLse);
  auto args = inputs.createDerivativeArgs<JvpArgs>(out, statistics);
  args.tQ = tangents.q;
  args.tK = tangents.k;
  args.tV = tangents.v;
  args.tMask = tangents.mask;
  args.tangents = tangents.named;
  args.tOut = inputs.view(tOut);
  args.tLse = inputs.view(tLse);
  launch(q, spec, args, jvp);
  return nb::make_tuple(tOut, tLse);
}

/// DLPack dtype code, dtype bits, GPU index (negative for the CPU), shape and strides.
using TensorMetadata =
    std::tuple<uint8_t, uint8_t, int, std::vector<int64_t>, std::vector<int64_t>>;

DLTensor getTensorView(TensorMetadata& metadata) {
  auto& [code, bits, gpu, shape, strides] = metadata;
  const DLDevice device = gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, gpu};
  return {nullptr,        device, static_cast<int>(shape.size()), {code, bits, 1}, shape.data(),
          strides.data(), 0};
}

/// `name` is "out", "lse", "statistics", or the name of an input, which selects its gradient.
TensorMetadata inferResultMetadata(const std::string& name, const Spec& spec,
                                   std::map<std::string, TensorMetadata> inputMetadata) {
  std::forward_list<DLTensor> views;
  PerInputTensors inputs;
  for (auto& [input, metadata] : inputMetadata)
    inputs.set(input, &views.emplace_front(getTensorView(metadata)));
  const ForwardArgs args{
      .q = inputs.q, .k = inputs.k, .v = inputs.v, .mask = inputs.mask, .tensors = inputs.named};
  const Layout layout = name == "out"          ? resultLayout(spec, args, Result::Out)
                        : name == "lse"        ? resultLayout(spec, args, Result::Lse)
                        : name == "statistics" ? resultLayout(spec, args, Result::Statistics)
                                               : gradientLayout(spec, args, name);
  return {layout.dtype.code,
          layout.dtype.bits,
          std::get<2>(inputMetadata.at("q")),
          {layout.shape.begin(), layout.shape.begin() + layout.ndim},
          {layout.strides.begin(), layout.strides.begin() + layout.ndim}};
}

bool areMaterialized(const nb::args& objects) {
  for (const nb::handle object : objects)
    if (!object.is_none() && !getViewIfMaterialized(object)) return false;
  return true;
}

} // namespace
} // namespace attnc::torch

NB_MODULE(_torch, module) { // NOLINT(performance-unnecessary-value-param)
  using namespace attnc::torch;
  using namespace nb::literals;
  nb::module_::import_("attnc._core"); // It binds Spec and the errors.
  initializeHost();
  nb::set_leak_warnings(false); // Torch never releases registered kernels.
  const nb::exception<Failure> failure(module, "Failure", PyExc_RuntimeError);

  const auto defineOp = [&](const char* name, auto function, auto... others) {
    module.def(name, function, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "random"_a.none(), "spec"_a,
               "names"_a, "tensors"_a, others...);
  };
  defineOp("forward", runForward, "lse"_a, "statistics"_a);
  defineOp("backward", runBackward, "out"_a, "statistics"_a, "d_out"_a, "d_lse"_a.none(), "wrt"_a,
           "deterministic"_a);
  defineOp("tangent", runTangent, "out"_a, "statistics"_a, "tangents"_a, "lse"_a, "wrt"_a);
  module.def("forward_if_simple", forwardIfSimple, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "spec"_a,
             "grouped"_a);
  module.def("outline_of", inferResultMetadata);
  module.def("are_plain", areMaterialized);
  module.def("needs_random_state",
             [](const attnc::Spec& spec) { return spec.dropout != 0 && !spec.seed; });
  module.def("text_of", attnc::formatOpSpec);
  module.def("parse_op_spec", [](const std::string& json) { return attnc::parseOpSpec(json); });
}
