#pragma once

#include "ir/kernel/Target.h"

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace attnc {

/// An integer expression over the launch parameters.
struct LaunchExpression {
  enum class Op { Constant, Parameter, Add, Subtract, Multiply, Divide, Min, Max };

  Op op = Op::Constant;
  int64_t value = 0; ///< The constant, or an index into `Artifact::parameters`.
  std::vector<LaunchExpression> operands{}; ///< Two for a binary op, otherwise empty.

  int64_t evaluate(std::span<const int64_t> parameters) const;
  bool operator==(const LaunchExpression&) const = default;
};

/// The arguments of cuTensorMapEncodeTiled, innermost dim first.
struct TensorMap {
  int elementBytes = 0;
  int swizzleBytes = 0;
  std::vector<LaunchExpression> extents{};
  std::vector<LaunchExpression> strideBytes{}; ///< For every dim but the innermost.
  std::vector<int> box{};
};

struct Argument {
  /// Addresses are I64. For F32 and F64, `value` evaluates to the bits of a double.
  enum class Kind { I32, I64, F32, F64, TensorMap };

  Kind kind = Kind::I64;
  LaunchExpression value{}; ///< For a tensor map, its base address.
  TensorMap map{};
};

/// A CPU kernel computes one work tile per call. Each argument is stored at the start of an 8-byte
/// slot. `scratch` is private to the calling thread, 64-byte aligned and uninitialized.
using CpuFunction = void (*)(const int64_t* arguments, int64_t workTileIndex, void* scratch);

struct Kernel {
  std::string name;
  std::vector<Argument> arguments{};
  LaunchExpression blocks{}; ///< GPU grid size along x, or CPU work tile count. Below 2^31.
  int threads = 1;           ///< Threads per GPU block.
  int scratchBytes = 0;      ///< Dynamic shared memory per GPU block, or scratch per CPU thread.
};

/// The launch parameter that the executor sets: the GPU's SM count, or the CPU thread count.
inline constexpr const char* kProcessorCountParameter = "units";

/// Compiled code and its launch metadata.
struct Artifact {
  Target target;
  /// Names of the 64-bit values that a launch supplies: integers, addresses, or bits of a double.
  std::vector<std::string> parameters{};
  std::vector<Kernel> kernels{}; ///< Launched in order.
  std::string binary{};          ///< A cubin, or a relocatable object for the CPU.
  std::string ptx{};
  std::string toolVersion{}; ///< The NVRTC version. Empty for the CPU.
  /// The size of the memory that the kernels share through the parameter "workspace". That memory
  /// is 16-byte aligned and uninitialized. Its size depends only on the size parameters.
  LaunchExpression workspaceBytes{};
};

} // namespace attnc
