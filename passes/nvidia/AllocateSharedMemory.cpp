// Assigns shared memory offsets to the stages of every pipeline, followed by the mbarriers.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/nvidia/SharedMemoryLayout.h"

using namespace mlir;

namespace attnc {

LogicalResult allocateSharedMemory(ModuleOp module, const Schedule&) {
  constexpr int kBarrierBytes = 8;
  for (auto launch : collect<nv::LaunchOp>(module)) {
    const auto pipelines = collect<nv::PipelineOp>(launch->getParentOp());
    uint32_t allocatedBytes = 0;
    for (nv::PipelineOp pipeline : pipelines) {
      const SharedMemoryLayout layout(nv::getTileType(pipeline));
      if (layout.panelRowBytes < 32 || (layout.rows > 1 && layout.rows % 16 != 0))
        return pipeline.emitOpError("needs a multiple of 16 rows, each a multiple of 32 bytes");
      pipeline.setOffset(allocatedBytes);
      allocatedBytes += pipeline.getStages() * layout.getStageBytes();
    }
    for (nv::PipelineOp pipeline : pipelines) {
      if (!pipeline.getBulk()) continue;
      pipeline.setBarriers(allocatedBytes);
      allocatedBytes += 2 * pipeline.getStages() * kBarrierBytes;
    }
    launch.setShared(allocatedBytes);
  }
  return success();
}

} // namespace attnc
