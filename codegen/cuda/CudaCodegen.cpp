#include "codegen/cuda/CudaCodegen.h"

#include "codegen/LaunchPlan.h"
#include "codegen/cuda/Nvrtc.h"
#include "codegen/cuda/Printer.h"
#include "ir/dialects/Nv.h"
#include "support/Errors.h"

using namespace mlir;

namespace attnc {
namespace {

Argument buildTensorMapArgument(nv::TensorMapOp op, LaunchPlan& plan) {
  TensorMap map{static_cast<int>(op.getElementBytes()), static_cast<int>(op.getSwizzleBytes())};
  for (Value extent : op.getExtents()) map.extents.push_back(plan.buildExpression(extent));
  for (Value stride : op.getStrideBytes()) map.strideBytes.push_back(plan.buildExpression(stride));
  map.box.assign(op.getBox().begin(), op.getBox().end());
  return {Argument::Kind::TensorMap, plan.buildExpression(op.getBase()), std::move(map)};
}

Kernel buildKernelDescription(tile::KernelOp op, LaunchPlan& plan) {
  Kernel kernel{op.getKernelName().str()};
  plan.reserveWorkspace(op);
  for (Operation& inner : *op.getBody()) {
    if (auto parameter = dyn_cast<tile::ParameterOp>(inner)) {
      kernel.arguments.push_back(plan.buildArgument(parameter));
    } else if (auto map = dyn_cast<nv::TensorMapOp>(inner)) {
      kernel.arguments.push_back(buildTensorMapArgument(map, plan));
    } else if (auto launch = dyn_cast<nv::LaunchOp>(inner)) {
      kernel.blocks = plan.buildExpression(launch.getBlocks());
      kernel.threads = launch.getThreads();
      kernel.scratchBytes = launch.getShared();
    }
  }
  return kernel;
}

} // namespace

Artifact emitCuda(ModuleOp module, const Target& target) {
  Artifact artifact{target};
  LaunchPlan plan(artifact);
  for (auto op : module.getOps<tile::KernelOp>()) {
    artifact.kernels.push_back(buildKernelDescription(op, plan));
    if (const int bytes = artifact.kernels.back().scratchBytes; bytes > target.sharedBytes())
      throw CompilerError("the schedule needs " + std::to_string(bytes) +
                          " bytes of shared memory, and the target has " +
                          std::to_string(target.sharedBytes()));
  }
  CudaBinary binary = compileCuda(printCuda(module), target);
  artifact.binary = std::move(binary.cubin);
  artifact.ptx = std::move(binary.ptx);
  artifact.toolVersion = getNvrtcVersion(target);
  return artifact;
}

} // namespace attnc
