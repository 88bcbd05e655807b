// Runs causal bf16 attention from a bundle, through the C API of attnc::runtime, and checks it.
// Usage: runtime_only_server BUNDLE HEAD_DIM
#include "runtime/device/CudaDriver.h"
#include "support/ElementConversion.h"

#include <attnc/attnc.h>

#include <array>
#include <cmath>
#include <iostream>
#include <vector>

namespace {

constexpr DLDataType kBfloat{kDLBfloat, 16, 1};
constexpr int64_t kLength = 77;

void require(attnc_status status) {
  if (status != ATTNC_OK) throw std::runtime_error(attnc_last_error());
}

void serve(const char* bundle, int64_t dim) {
  require(attnc_load_bundle(bundle));
  const attnc::CudaContextScope context(attnc::CudaDevice::get(0));
  std::array shape{kLength, dim};
  std::vector<uint16_t> host(kLength * dim);
  const auto upload = [&] {
    CUdeviceptr address = 0;
    ATTNC_CUDA(cuMemAlloc, &address, 2 * host.size());
    ATTNC_CUDA(cuMemcpyHtoD, address, host.data(), 2 * host.size());
    return DLTensor{
        reinterpret_cast<void*>(address), {kDLCUDA, 0}, 2, kBfloat, shape.data(), nullptr, 0};
  };
  // With equal scores, each query gets the mean of the positions up to its own.
  const DLTensor zeros = upload(), out = upload();
  for (int64_t index = 0; index < std::ssize(host); ++index) {
    const int64_t position = index / dim;
    attnc::storeElement(kBfloat, host.data(), index, position);
  }
  const DLTensor positions = upload();

  attnc_spec* spec = nullptr;
  require(attnc_spec_create(R"({"causal": true})", &spec));
  attnc_forward_args args{};
  args.size = sizeof args;
  args.q = args.k = &zeros;
  args.v = &positions;
  args.out = &out;
  const attnc_status status = attnc_forward(spec, &args);
  attnc_spec_destroy(spec);
  require(status);

  ATTNC_CUDA(cuMemcpyDtoH, host.data(), reinterpret_cast<CUdeviceptr>(out.data), 2 * host.size());
  for (int64_t index = 0; index < std::ssize(host); ++index) {
    const int64_t position = index / dim;
    if (!(std::abs(attnc::loadElement(kBfloat, host.data(), index) - position / 2.0) < 0.1))
      throw std::runtime_error("row " + std::to_string(position) + " is wrong");
  }
}

} // namespace

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  serve(argv[1], std::stoi(argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
