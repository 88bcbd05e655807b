#include "TorchHost.h"

#include <dlfcn.h>

#include <span>

namespace attnc::torch {
namespace {

/// DLPackExchangeAPI of DLPack 1.3, which is newer than Debian's header. A call that fails returns
/// -1 and sets a Python error.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const ExchangeApi* previous;
  std::array<void*, 3> managedTensorFunctions;
  int (*view)(void* object, DLTensor* out);
  int (*currentStream)(DLDeviceType type, int32_t device, void** stream);
};

/// The handles are never released: they must outlive the interpreter's last call.
struct Host {
  const ExchangeApi* exchange = nullptr;
  nb::handle tensorType, parameterType, isNegated, newEmptyStrided, emptyStridedOnCpu;
  nb::handle uint8, bfloat16, float16, float32, float64;
  // From torch/csrc/stable/c/shim.h. Both return 0 on success.
  int32_t (*threadCount)(uint32_t* count) = nullptr;
  int32_t (*parallelFor)(int64_t begin, int64_t end, int64_t grain,
                         void (*body)(int64_t begin, int64_t end, void* context),
                         void* context) = nullptr;
} host;

template <typename Function> void loadSymbol(Function& function, const char* name) {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
  if (!function) throw nb::import_error("attnc.torch needs PyTorch 2.10 or later");
}

nb::object toTuple(std::span<const int64_t> values) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(values)));
  for (size_t index = 0; index < values.size(); ++index)
    PyTuple_SetItem(tuple.ptr(), index, PyLong_FromLongLong(values[index]));
  return tuple;
}

nb::handle getTorchDtype(DLDataType dtype) {
  if (dtype.code != kDLFloat) return dtype.code == kDLBfloat ? host.bfloat16 : host.uint8;
  return dtype.bits == 16 ? host.float16 : dtype.bits == 32 ? host.float32 : host.float64;
}

int getThreadCount() {
  uint32_t count = 1;
  host.threadCount(&count);
  return static_cast<int>(count);
}

} // namespace

void initializeHost() {
  const nb::module_ torch = nb::module_::import_("torch");
  loadSymbol(host.threadCount, "torch_get_num_threads");
  loadSymbol(host.parallelFor, "torch_parallel_for");
  const auto retain = [](nb::object object) { return object.release(); };
  host.tensorType = retain(torch.attr("Tensor"));
  host.parameterType = retain(torch.attr("nn").attr("Parameter"));
  host.isNegated = retain(host.tensorType.attr("is_neg"));
  host.newEmptyStrided = retain(host.tensorType.attr("new_empty_strided"));
  // The allocator of Inductor-generated code. It bypasses the dispatcher, which makes it 3x faster.
  host.emptyStridedOnCpu =
      retain(torch.attr("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cpu"));
  host.uint8 = retain(torch.attr("uint8"));
  host.bfloat16 = retain(torch.attr("bfloat16"));
  host.float16 = retain(torch.attr("float16"));
  host.float32 = retain(torch.attr("float32"));
  host.float64 = retain(torch.attr("float64"));

  const nb::capsule apiCapsule =
      nb::cast<nb::capsule>(host.tensorType.attr("__dlpack_c_exchange_api__"));
  host.exchange = static_cast<const ExchangeApi*>(apiCapsule.data());
  while (host.exchange && host.exchange->major != 1) host.exchange = host.exchange->previous;
  if (!host.exchange) throw nb::import_error("this PyTorch no longer offers DLPack 1");
}

DLTensor getTensorView(nb::handle tensor) {
  DLTensor view;
  if (host.exchange->view(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

std::optional<DLTensor> getViewIfMaterialized(nb::handle object) {
  if (!object.type().is(host.tensorType) && !object.type().is(host.parameterType)) return {};
  DLTensor view;
  if (host.exchange->view(object.ptr(), &view) != 0) { // Sparse, nested, or a transform's wrapper.
    PyErr_Clear();
    return {};
  }
  // Meta tensors and lazy zero tensors have no storage; a lazy negation is not applied to storage.
  if (!view.data || host.isNegated(object).is(Py_True)) return {};
  return view;
}

nb::object allocateTensor(nb::handle prototype, DLDevice device, const Layout& layout) {
  using namespace nb::literals;
  const nb::object shape = toTuple(std::span(layout.shape).first(layout.ndim));
  const nb::object strides = toTuple(std::span(layout.strides).first(layout.ndim));
  const nb::handle dtype = getTorchDtype(layout.dtype);
  if (device.device_type == kDLCPU) return host.emptyStridedOnCpu(shape, strides, dtype);
  return host.newEmptyStrided(prototype, shape, strides, "dtype"_a = dtype);
}

void* getCurrentStream(DLDevice device) {
  void* stream = nullptr;
  if (device.device_type == kDLCUDA &&
      host.exchange->currentStream(device.device_type, device.device_id, &stream) != 0)
    throw nb::python_error();
  return stream;
}

IntraOpThreads::IntraOpThreads() : BorrowedThreads(getThreadCount()) {}

void IntraOpThreads::run(int taskCount, Task task, void* context) {
  std::pair call{task, context};
  host.parallelFor(
      0, taskCount, 1,
      [](int64_t, int64_t, void* shared) {
        const auto [task, context] = *static_cast<decltype(call)*>(shared);
        task(context);
      },
      &call);
}

} // namespace attnc::torch
