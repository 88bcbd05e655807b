#include "reference/DeviceTensors.h"

#include "runtime/device/CudaDriver.h"

#include <algorithm>

namespace attnc::cli {

struct DeviceTensors::Allocation {
  CUdeviceptr address = 0;
  decltype(&cuMemFree) release = ATTNC_CUDA_FUNCTION(cuMemFree);

  explicit Allocation(size_t bytes) { ATTNC_CUDA(cuMemAlloc, &address, bytes); }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { release(address); }
};

DeviceTensors::DeviceTensors(Workload& workload, DLDevice device)
    : workload_(workload), device_(device), q_(copyToDevice(workload.q)),
      k_(copyToDevice(workload.k)), v_(copyToDevice(workload.v)),
      mask_(workload.mask ? std::optional(copyToDevice(*workload.mask)) : std::nullopt),
      out_(copyToDevice(workload.out)) {
  for (const auto& [name, tensor] : workload.named)
    named_.push_back({name.c_str(), &namedViews_.emplace_back(copyToDevice(tensor))});
  if (workload.dOut) {
    const Layout layout = resultLayout(workload.spec, args(), Result::Statistics);
    statistics_ = allocateScratch("statistics", layout.dtype,
                                  {layout.shape.begin(), layout.shape.begin() + layout.ndim});
    dOut_ = copyToDevice(*workload.dOut);
    for (const HostTensor& gradient : workload.gradients)
      gradients_.push_back(copyToDevice(gradient));
    for (size_t index = 0; index < gradients_.size(); ++index)
      if (const char* input = workload.gradientNames[index].c_str() + 2; workload.find(input))
        namedGradients_.push_back({input, &gradients_[index]});
  }
  wait();
}

DeviceTensors::~DeviceTensors() = default;

DLTensor DeviceTensors::copyToDevice(const HostTensor& tensor) {
  DLTensor view = tensor.view();
  view.device = device_;
  if (!isOnGpu() || tensor.bytes().empty()) return view;
  const CudaContextScope context(CudaDevice::get(device_.device_id));
  const CUdeviceptr address =
      allocations_.emplace_back(std::make_unique<Allocation>(tensor.bytes().size()))->address;
  ATTNC_CUDA(cuMemcpyHtoD, address, tensor.bytes().data(), tensor.bytes().size());
  view.data = reinterpret_cast<void*>(address);
  return view;
}

DLTensor DeviceTensors::allocateScratch(const char* name, DLDataType dtype,
                                        std::vector<int64_t> shape) {
  const HostTensor& tensor = scratch_.emplace_back(name, dtype, std::move(shape));
  std::ranges::fill(tensor.bytes(), '\xFF');
  return copyToDevice(tensor);
}

ForwardArgs DeviceTensors::args() const {
  return {.q = &q_,
          .k = &k_,
          .v = &v_,
          .mask = mask_ ? &*mask_ : nullptr,
          .out = &out_,
          .statistics = statistics_ ? &*statistics_ : nullptr,
          .random = workload_.randomState,
          .tensors = named_};
}

BackwardArgs DeviceTensors::backwardArgs() {
  BackwardArgs args{.q = &q_,
                    .k = &k_,
                    .v = &v_,
                    .mask = mask_ ? &*mask_ : nullptr,
                    .out = &out_,
                    .statistics = &*statistics_,
                    .random = workload_.randomState,
                    .dOut = &*dOut_,
                    .dQ = &gradients_[0],
                    .dK = &gradients_[1],
                    .dV = &gradients_[2],
                    .tensors = named_,
                    .gradients = namedGradients_};
  if (workload_.hasAdditiveMask()) args.dMask = &gradients_[workload_.getGradientIndex("mask")];
  if (!workspace_) {
    workspace_ =
        allocateScratch("workspace", kBoolDataType, {workspaceBytes(workload_.spec, args)});
    wait();
  }
  args.workspace = workspace_->data;
  args.workspaceBytes = workspace_->shape[0];
  return args;
}

void DeviceTensors::wait() const {
  if (!isOnGpu()) return;
  const CudaContextScope context(CudaDevice::get(device_.device_id));
  checkCuda(ATTNC_CUDA_FUNCTION(cuCtxSynchronize)(), "cuCtxSynchronize");
}

void DeviceTensors::copyResultsToHost() const {
  wait();
  copyToHost(out_, workload_.out);
  for (size_t index = 0; index < gradients_.size(); ++index)
    copyToHost(gradients_[index], workload_.gradients[index]);
}

void DeviceTensors::copyToHost(const DLTensor& deviceTensor, const HostTensor& tensor) const {
  const std::span<char> bytes = tensor.bytes();
  if (!isOnGpu() || bytes.empty()) return;
  const CudaContextScope context(CudaDevice::get(device_.device_id));
  ATTNC_CUDA(cuMemcpyDtoH, bytes.data(), reinterpret_cast<CUdeviceptr>(deviceTensor.data),
             bytes.size());
}

} // namespace attnc::cli
