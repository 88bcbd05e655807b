// attnc._core: bindings of the C++ API. Tensors are passed as DLPack capsules.

#include "Deploying.h"
#include "Gil.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <span>
#include <variant>

namespace nb = nanobind;
using namespace nb::literals;

namespace {

/// DLManagedTensorVersioned of DLPack 1, which is newer than Debian's header.
struct VersionedTensor {
  static constexpr uint64_t kReadOnlyFlag = 1;
  static constexpr uint64_t kCopiedFlag = 2;

  uint32_t major;
  uint32_t minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  DLTensor tensor;
};

/// Returns null for a legacy capsule (before DLPack 1).
VersionedTensor* getVersionedTensor(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) return nullptr;
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned"))
    throw nb::type_error("__dlpack__ did not return an unused DLPack capsule");
  auto* tensor = static_cast<VersionedTensor*>(nb::borrow<nb::capsule>(capsule).data());
  if (tensor->major != 1) throw nb::type_error("__dlpack__ gave a version other than DLPack 1");
  return tensor;
}

/// The capsule is left unconsumed, so it keeps the tensor alive and frees it afterwards.
DLTensor* getTensor(nb::handle capsule) {
  if (capsule.is_none()) return nullptr;
  if (VersionedTensor* managed = getVersionedTensor(capsule)) return &managed->tensor;
  return &static_cast<DLManagedTensor*>(nb::borrow<nb::capsule>(capsule).data())->dl_tensor;
}

bool isWritable(nb::handle capsule) {
  const VersionedTensor* managed = getVersionedTensor(capsule);
  return !managed ||
         !(managed->flags & (VersionedTensor::kReadOnlyFlag | VersionedTensor::kCopiedFlag));
}

nb::object toTuple(std::span<const int64_t> values) {
  nb::list list;
  for (const int64_t value : values) list.append(value);
  return nb::tuple(list);
}

/// `capsules` is None or a dict from names to capsules. The result points into it.
std::vector<attnc::NamedTensor> getNamedTensors(nb::handle capsules) {
  std::vector<attnc::NamedTensor> tensors;
  if (capsules.is_none()) return tensors;
  for (const auto [name, capsule] : nb::cast<nb::dict>(capsules)) {
    const auto text = nb::cast<std::string_view>(name);
    if (text.find('\0') != text.npos) throw attnc::InputError("a tensor's name has a zero byte");
    tensors.push_back({nb::borrow<nb::str>(name).c_str(), getTensor(capsule)});
  }
  return tensors;
}

/// Returns (shape, strides, dtype name). The dtype is None if it equals the corresponding input's.
/// `name` is "out", "lse", "statistics", or "d_" followed by an input's name.
nb::tuple resultLayout(const attnc::Spec& spec, std::string_view name, nb::handle q, nb::handle k,
                       nb::handle v, nb::handle mask, nb::handle named) {
  using enum attnc::Result;
  const auto tensors = getNamedTensors(named);
  const attnc::ForwardArgs args{.q = getTensor(q),
                                .k = getTensor(k),
                                .v = getTensor(v),
                                .mask = getTensor(mask),
                                .tensors = tensors};
  const attnc::Result result = name == "lse" ? Lse : name == "statistics" ? Statistics : Out;
  const attnc::Layout layout = name.starts_with("d_")
                                   ? attnc::gradientLayout(spec, args, name.substr(2))
                                   : attnc::resultLayout(spec, args, result);
  nb::object dtype = nb::none();
  if (result == Lse || result == Statistics) dtype = nb::str("float{}").format(layout.dtype.bits);
  return nb::make_tuple(toTuple(std::span(layout.shape).first(layout.ndim)),
                        toTuple(std::span(layout.strides).first(layout.ndim)), dtype);
}

bool isOnGpu(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCUDA || tensor.device.device_type == kDLCUDAManaged;
}

/// Validates the device and contiguity of a tensor that the C++ API takes as a raw pointer.
struct DenseMemory {
  DenseMemory(const std::string& name, const DLTensor& tensor, const DLTensor& deviceReference)
      : address(static_cast<char*>(tensor.data) + tensor.byte_offset) {
    const DLDevice &first = tensor.device, &second = deviceReference.device;
    const bool isManagedAccess =
        isOnGpu(tensor) && isOnGpu(deviceReference) &&
        (first.device_type == kDLCUDAManaged || second.device_type == kDLCUDAManaged);
    if (!isManagedAccess &&
        (first.device_type != second.device_type || first.device_id != second.device_id))
      throw attnc::InputError(name + " is not on the device that the call runs on");
    for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
      if (tensor.strides && tensor.shape[dim] > 1 && tensor.strides[dim] != elementCount)
        throw attnc::InputError(name + " has gaps or is transposed; it must be dense");
      elementCount *= tensor.shape[dim];
    }
  }

  void* address;
  int64_t elementCount = 1;
};

const uint64_t* getCounterAddress(const std::string& name, nb::handle capsule,
                                  const DLTensor& deviceReference) {
  const DLTensor& tensor = *getTensor(capsule);
  const DenseMemory memory(name, tensor, deviceReference);
  const bool isInteger = tensor.dtype.code == kDLInt || tensor.dtype.code == kDLUInt;
  if (!isInteger || tensor.dtype.bits != 64 || memory.elementCount != 1)
    throw attnc::InputError(name + " is an array, so it must hold one 64-bit integer");
  return static_cast<const uint64_t*>(memory.address);
}

/// `pair` is None or (seed, offset), as two integers or two capsules.
std::optional<attnc::RandomState> parseRandomState(nb::handle pair,
                                                   const DLTensor& deviceReference) {
  if (pair.is_none()) return std::nullopt;
  const nb::object seed = pair[0], offset = pair[1];
  if (nb::isinstance<nb::int_>(seed) != nb::isinstance<nb::int_>(offset))
    throw attnc::InputError("random.seed and random.offset must both be integers, or both arrays");
  if (nb::isinstance<nb::int_>(seed))
    return {{.seed = nb::cast<uint64_t>(seed), .offset = nb::cast<uint64_t>(offset)}};
  return {{.seedAt = getCounterAddress("random.seed", seed, deviceReference),
           .offsetAt = getCounterAddress("random.offset", offset, deviceReference)}};
}

/// `workspace` is a capsule, or None for attnc to allocate one.
void setWorkspace(auto& args, nb::handle workspace) {
  if (const DLTensor* tensor = getTensor(workspace)) {
    const DenseMemory memory("workspace", *tensor, *args.q);
    args.workspace = memory.address;
    args.workspaceBytes = memory.elementCount * tensor->dtype.bits / 8;
  }
}

/// On a GPU, the framework's allocator may have cached most of the device memory, so it provides
/// the workspace through `allocate(prototype, bytes, stream)`. Returns that call's result, or None.
nb::object allocateWorkspace(const attnc::Spec& spec, auto& args, nb::handle allocate,
                             nb::handle prototype) {
  if (!isOnGpu(*args.q)) return nb::none();
  const int64_t bytes = [&] {
    const attnc::python::GilRelease gilReleased;
    return attnc::workspaceBytes(spec, args);
  }();
  nb::object workspace =
      bytes ? allocate(prototype, bytes, reinterpret_cast<uintptr_t>(args.stream)) : nb::none();
  setWorkspace(args, workspace);
  return workspace;
}

/// The fast path: a forward with only q, k, v and mask. Returns the owner of its workspace.
nb::object forward(const attnc::Spec& spec, nb::handle q, nb::handle k, nb::handle v,
                   nb::handle mask, nb::handle out, uintptr_t stream, nb::handle allocate,
                   nb::handle prototype) {
  attnc::ForwardArgs args{.q = getTensor(q),
                          .k = getTensor(k),
                          .v = getTensor(v),
                          .mask = getTensor(mask),
                          .out = getTensor(out),
                          .stream = reinterpret_cast<void*>(stream)};
  nb::object workspace = allocateWorkspace(spec, args, allocate, prototype);
  const attnc::python::GilRelease gilReleased;
  attnc::forward(spec, args);
  return workspace;
}

/// The arguments of a forward, backward or JVP call, whose workspace size can be queried before it
/// runs. `extraTensors` maps names such as "d_out" to capsules, and "derivatives" to a dict of the
/// named tensors' gradients or tangents.
class Call {
public:
  Call(attnc::Direction direction, nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
       nb::handle named, nb::handle random, const nb::dict& extraTensors)
      : owners(nb::make_tuple(q, k, v, mask, named, random, extraTensors)),
        tensors(getNamedTensors(named)),
        derivatives(getNamedTensors(extraTensors.get("derivatives", nb::none()))) {
    const auto tensor = [&](const char* name) {
      return getTensor(extraTensors.get(name, nb::none()));
    };
    if (direction == attnc::Direction::Forward)
      args = attnc::ForwardArgs{.lse = tensor("lse")};
    else if (direction == attnc::Direction::Backward)
      args = attnc::BackwardArgs{.dOut = tensor("d_out"),
                                 .dLse = tensor("d_lse"),
                                 .dQ = tensor("d_q"),
                                 .dK = tensor("d_k"),
                                 .dV = tensor("d_v"),
                                 .dMask = tensor("d_mask"),
                                 .gradients = derivatives};
    else
      args = attnc::JvpArgs{.tQ = tensor("t_q"),
                            .tK = tensor("t_k"),
                            .tV = tensor("t_v"),
                            .tMask = tensor("t_mask"),
                            .tangents = derivatives,
                            .tOut = tensor("t_out"),
                            .tLse = tensor("t_lse")};
    std::visit(
        [&](auto& common) {
          common.q = getTensor(q);
          common.k = getTensor(k);
          common.v = getTensor(v);
          common.mask = getTensor(mask);
          common.tensors = tensors;
          common.out = tensor("out");
          common.statistics = tensor("statistics");
          common.random = parseRandomState(random, *common.q);
        },
        args);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] int64_t workspaceBytes(const attnc::Spec& spec) const {
    const attnc::python::GilRelease gilReleased;
    return std::visit([&](const auto& callArgs) { return attnc::workspaceBytes(spec, callArgs); },
                      args);
  }

  /// Returns the seed and offset that a forward used.
  std::pair<uint64_t, uint64_t> run(const attnc::Spec& spec, nb::handle workspace, uintptr_t stream,
                                    nb::handle allocate, nb::handle prototype) {
    std::visit(
        [&](auto& common) {
          common.stream = reinterpret_cast<void*>(stream);
          if (workspace.is_none())
            workspaceOwner = allocateWorkspace(spec, common, allocate, prototype);
          else
            setWorkspace(common, workspace);
        },
        args);
    const attnc::python::GilRelease gilReleased;
    attnc::RandomState usedState;
    if (const auto* callArgs = std::get_if<attnc::ForwardArgs>(&args))
      usedState = attnc::forward(spec, *callArgs);
    if (const auto* callArgs = std::get_if<attnc::BackwardArgs>(&args))
      attnc::backward(spec, *callArgs);
    if (const auto* callArgs = std::get_if<attnc::JvpArgs>(&args)) attnc::jvp(spec, *callArgs);
    return {usedState.seed, usedState.offset};
  }

private:
  nb::tuple owners;
  nb::object workspaceOwner;
  std::vector<attnc::NamedTensor> tensors;
  std::vector<attnc::NamedTensor> derivatives;
  std::variant<attnc::ForwardArgs, attnc::BackwardArgs, attnc::JvpArgs> args;
};

void dropoutMask(const attnc::Spec& spec, nb::handle random, nb::handle keep,
                 const std::array<int64_t, ATTNC_MAX_RANK>& origin) {
  const DLTensor* tensor = getTensor(keep);
  const std::optional<attnc::RandomState> state = parseRandomState(random, *tensor);
  const attnc::python::GilRelease gilReleased;
  attnc::dropoutMask(spec, state, tensor, origin);
}

nb::list tune(const attnc::Spec& spec, const nb::list& inputs, uintptr_t stream,
              const std::string& device, bool backward, double budget, nb::handle progress) {
  const auto tensors = getNamedTensors(inputs[4]);
  const attnc::ForwardArgs args{.q = getTensor(inputs[0]),
                                .k = getTensor(inputs[1]),
                                .v = getTensor(inputs[2]),
                                .mask = getTensor(inputs[3]),
                                .stream = reinterpret_cast<void*>(stream),
                                .tensors = tensors};
  const bool hasInputs = args.q || args.k || args.v || args.mask;
  return attnc::python::tune(spec, {device, backward, budget, hasInputs ? &args : nullptr},
                             progress);
}

nb::dict getStats() {
  const attnc::Stats counts = attnc::stats();
  nb::dict result;
  result["compiles"] = counts.compiles;
  result["cache_hits"] = counts.cacheHits;
  result["disk_hits"] = counts.diskHits;
  result["bundle_hits"] = counts.bundleHits;
  result["launches"] = counts.launches;
  return result;
}

} // namespace

NB_MODULE(_core, module) { // NOLINT(performance-unnecessary-value-param)
  // Objects that a module still references at exit, as after torch's profiler has run, are not
  // leaks.
  nb::set_leak_warnings(false);
  module.attr("version") = attnc::version();

  // Other failures become RuntimeError. The translator registered last is tried first.
  const nb::exception<attnc::InputError> inputError(module, "InputError", PyExc_ValueError);
  const nb::exception<attnc::UnsupportedError> unsupported(module, "UnsupportedError", inputError);

  nb::class_<attnc::Spec>(module, "Spec")
      .def_static("parse", &attnc::Spec::parse)
      .def_ro("dropout", &attnc::Spec::dropout);

  nb::enum_<attnc::Direction>(module, "Direction")
      .value("FORWARD", attnc::Direction::Forward)
      .value("BACKWARD", attnc::Direction::Backward)
      .value("JVP", attnc::Direction::Jvp);

  nb::class_<Call>(module, "Call")
      .def(nb::init<attnc::Direction, nb::handle, nb::handle, nb::handle, nb::handle, nb::handle,
                    nb::handle, nb::dict>(),
           "direction"_a, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "named"_a, "random"_a.none(),
           "others"_a)
      .def("workspace_bytes", &Call::workspaceBytes)
      .def("run", &Call::run, "spec"_a, "workspace"_a.none(), "stream"_a, "allocate"_a, "like"_a);

  module.def("result_layout", resultLayout, "spec"_a, "name"_a, "q"_a, "k"_a, "v"_a,
             "mask"_a.none(), "named"_a = nb::none());
  module.def("forward", forward, "spec"_a, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "out"_a,
             "stream"_a, "allocate"_a, "like"_a);
  module.def("is_int64", [](nb::handle capsule) {
    return getTensor(capsule)->dtype.code == kDLInt && getTensor(capsule)->dtype.bits == 64;
  });
  module.def("dropout_mask", dropoutMask, "spec"_a, "random"_a.none(), "keep"_a, "origin"_a);
  module.def("is_writable", isWritable);
  module.def("retype_as_bfloat16",
             [](nb::handle capsule) { getTensor(capsule)->dtype.code = kDLBfloat; });
  module.def("why_unsupported",
             [](const attnc::Spec& spec, std::string_view target, attnc::Direction direction) {
               return attnc::supports(spec, target, direction).reason;
             });
  module.def("tune", tune);
  module.def("load_bundle", attnc::loadBundle);
  module.def("stats", getStats);
  module.def("get_threads", attnc::threads, "The threads that a CPU call may use.");
  module.def("set_threads", attnc::setThreads, "count"_a,
             "Limits the threads of later CPU calls. 0 restores the default.");
}
