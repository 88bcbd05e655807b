// Access to PyTorch's tensors, allocator, current stream and thread pool. It uses torch's stable C
// interfaces, so one build supports every release from 2.10 on.
#pragma once

#include <attnc/attnc.hpp>
#include <attnc/threads.hpp>

#include <nanobind/nanobind.h>

namespace attnc::torch {

namespace nb = nanobind;

/// Imports torch. Must be called once, before any other function in this header.
void initializeHost();

/// The result points into the tensor.
DLTensor getTensorView(nb::handle tensor);

/// Returns nullopt unless `object` is a Tensor or Parameter whose memory contains its values. Other
/// subclasses are excluded because they may intercept ops.
std::optional<DLTensor> getViewIfMaterialized(nb::handle object);

/// Allocates a tensor with torch's allocator, on the device of `prototype`.
nb::object allocateTensor(nb::handle prototype, DLDevice device, const Layout& layout);

void* getCurrentStream(DLDevice device);

/// Torch's intra-op pool.
class IntraOpThreads final : public BorrowedThreads {
public:
  IntraOpThreads();
  void run(int taskCount, Task task, void* context) override;
};

} // namespace attnc::torch
