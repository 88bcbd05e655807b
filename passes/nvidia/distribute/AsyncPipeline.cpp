// Lowers shared memory pipelines: TMA with mbarriers, or cp.async with block-wide barriers.

#include "passes/nvidia/SharedMemoryLayout.h"
#include "passes/nvidia/distribute/Lowerings.h"

#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace mlir;

namespace attnc {
namespace {

constexpr int kSharedStoreBarrierId = 15; // WarpRoles.cpp uses the ids from 1 upward.

const Instruction kProxyFence{"fence_proxy_async", "fence.proxy.async.shared::cta;"};
const Instruction kSyncThreads{"sync_threads", "bar.sync 0;"};
const Instruction kWaitForParity{"mbarrier_wait",
                                 "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 "
                                 "p, [$0], $1; @!p bra AGAIN; }"};

const Instruction kCopyChunk{"cp_async_16", "cp.async.cg.shared.global [$0], [$1], 16, $2;"};
/// Stores the word $3 throughout the chunk instead, unless it is 0.
const Instruction kCopyOrFillChunk{
    "cp_async_16_or_fill",
    "{ .reg .pred p; setp.eq.u32 p, $3, 0; @p cp.async.cg.shared.global [$0], [$1], 16, $2; "
    "@!p st.shared.v4.b32 [$0], {$3, $3, $3, $3}; }"};

Instruction getTmaLoadInstruction(int rank) {
  std::string coordinates = "$3";
  for (int dim = 1; dim < rank; ++dim) coordinates += ", $" + std::to_string(3 + dim);
  return {llvm::formatv("tma_load_{0}d", rank),
          llvm::formatv("cp.async.bulk.tensor.{0}d.shared::cluster.global.mbarrier::complete_tx::"
                        "bytes [$0], [$1, {1}], [$2];",
                        rank, "{" + coordinates + "}")};
}

/// Each thread copies the same column of 16-byte chunks in every panel.
void copyChunks(ThreadBuilder& thread, const GlobalTileAccess& access,
                const SharedMemoryLayout& layout, IntValue buffer) {
  const int chunksPerRow = layout.panelRowBytes / 16,
            rowsPerPass = thread.warpCount * kWarpSize / chunksPerRow;
  const IntValue firstRow = thread.index / chunksPerRow,
                 firstByte = thread.index % chunksPerRow * 16;
  thread.buildUnrolledLoop(llvm::divideCeil(layout.rows, rowsPerPass), "pass", [&](IntValue pass) {
    const IntValue row = firstRow + pass * rowsPerPass;
    const IntValue swizzledOffset =
        layout.getSwizzledOffset(firstRow + pass * rowsPerPass % 8, firstByte);
    auto copyRow = [&] {
      thread.buildUnrolledLoop(layout.getPanelCount(), "panel", [&](IntValue panel) {
        const IntValue column =
            firstByte / layout.elementBytes + panel * (layout.panelRowBytes / layout.elementBytes);
        const IntValue validElementCount =
            (access.columns - column).min(16 / layout.elementBytes).max(0);
        SmallVector<Value> operands{
            buffer + layout.advanceOffset(swizzledOffset, pass * rowsPerPass / 8 * 8,
                                          panel * layout.panelRowBytes),
            access.getAddress(row, column),
            access.hasRow(row).select(validElementCount * layout.elementBytes, thread.i32(0))};
        if (!access.pages.empty())
          operands.push_back(
              access.isOnInvalidPage(row).select(thread.i32(kNanBits), thread.i32(0)));
        thread.ptx(access.pages.empty() ? kCopyChunk : kCopyOrFillChunk, operands);
      });
    };
    if (layout.rows % rowsPerPass == 0)
      copyRow();
    else
      thread.when(row < layout.rows, copyRow);
  });
}

/// The fallback for an unaligned view. A tile's element count is a multiple of the thread count.
void copyElements(ThreadBuilder& thread, const GlobalTileAccess& access,
                  const SharedMemoryLayout& layout, IntValue buffer) {
  const int threadCount = thread.warpCount * kWarpSize,
            columns = layout.rowBytes / layout.elementBytes;
  const std::string bits = std::to_string(8 * layout.elementBytes);
  thread.loop(thread.i32(0), thread.i32(layout.rows * columns / threadCount), [&](IntValue pass) {
    const IntValue element = pass * threadCount + thread.index;
    const IntValue row = element / columns, column = element % columns;
    const IntValue byte = column * layout.elementBytes;
    const IntValue swizzledOffset = layout.getSwizzledOffset(row, byte % layout.panelRowBytes) +
                                    byte / layout.panelRowBytes * layout.getPanelBytes();
    thread.ptx({"store_shared_u" + bits, "st.shared.u" + bits + " [$0], $1;"},
               {buffer + swizzledOffset, access.read(row, column)});
  });
}

/// Returns the blocks with a TMA pipeline's `User` ops. The result is empty unless each op is in
/// the body of a different innermost loop.
template <typename User> std::vector<Block*> getUserLoopBodies(nv::PipelineOp pipeline) {
  std::vector<Block*> loopBodies;
  for (Operation* user : llvm::make_filter_range(pipeline->getUsers(), llvm::IsaPred<User>)) {
    Block* block = user->getBlock();
    if (!pipeline.getBulk() || !isa<scf::ForOp>(block->getParentOp()) ||
        !block->getOps<scf::ForOp>().empty() || llvm::is_contained(loopBodies, block))
      return {};
    loopBodies.push_back(block);
  }
  llvm::sort(loopBodies);
  return loopBodies;
}

} // namespace

AsyncPipelines::AsyncPipelines(ThreadBuilder& thread, nv::LaunchOp launch) : thread(thread) {
  SmallVector<nv::PipelineOp> tmaPipelines;
  // Pipelines that advance in the same loop bodies share a cursor, which saves registers.
  std::map<std::pair<uint32_t, std::vector<Block*>>, Value> sharedCursors;
  for (nv::PipelineOp pipeline : collect<nv::PipelineOp>(launch->getParentOp())) {
    auto getOrCreateCursor = [&](StringRef suffix, std::vector<Block*> loopBodies) {
      Value privateCursor,
          &cursor = loopBodies.empty()
                        ? privateCursor
                        : sharedCursors[{pipeline.getStages(), std::move(loopBodies)}];
      if (cursor) return cursor;
      cursor = thread.allocate(2, thread.getI32Type(), nameOf(pipeline.getLoc(), "ring") + suffix);
      for (int fieldIndex : {0, 1}) thread.set(cursor, thread.i32(fieldIndex), thread.i32(0));
      return cursor;
    };
    resourcesByPipeline[pipeline] = {
        getOrCreateCursor("_head", getUserLoopBodies<nv::CopyAsyncOp>(pipeline)),
        getOrCreateCursor("_tail", getUserLoopBodies<nv::WaitOp>(pipeline))};
    if (pipeline.getBulk()) tmaPipelines.push_back(pipeline);
  }
  if (tmaPipelines.empty()) return;

  for (nv::PipelineOp pipeline : tmaPipelines) createTensorMap(pipeline);
  thread.when(thread.index.equals(0), [&] {
    const Instruction init{"mbarrier_init", "mbarrier.init.shared::cta.b64 [$0], $1;"};
    for (nv::PipelineOp pipeline : tmaPipelines) {
      thread.ptx({"prefetch_tensor_map", "prefetch.tensormap [$0];"},
                 resourcesByPipeline[pipeline].tensorMap);
      thread.buildUnrolledLoop(pipeline.getStages(), "stage", [&](IntValue stage) {
        thread.ptx(init, {getFullBarrier(pipeline, stage), thread.i32(1)});
        thread.ptx(init, {getEmptyBarrier(pipeline, stage), thread.i32(thread.warpCount)});
      });
    }
    thread.ptx({"fence_mbarrier_init", "fence.mbarrier_init.release.cluster;"});
  });
  thread.ptx(kSyncThreads);
}

void AsyncPipelines::createTensorMap(nv::PipelineOp pipeline) {
  OpBuilder::InsertionGuard guard(thread);
  thread.setInsertionPoint(pipeline);
  auto view = pipeline.getView().getDefiningOp<tile::ViewOp>();
  const SharedMemoryLayout layout(nv::getTileType(pipeline));
  const int rank = view.getSizes().size();
  Resources& resources = resourcesByPipeline[pipeline];
  SmallVector<Value> extents, strides;
  for (int dim = 0; dim < rank; ++dim) {
    IntValue extent = thread(view.getSizes()[dim]).toI64();
    const IntValue stride = thread(view.getStrides()[dim]);
    // TMA is only known to accept a stride of 0 with an extent of 1.
    if (dim < rank - 2) extent = (extent * stride.min(1)).max(1);
    resources.extents.push_back(extent.toI32());
    extents.insert(extents.begin(), extent);
    if (dim < rank - 1) strides.insert(strides.begin(), stride * layout.elementBytes);
  }
  SmallVector<int32_t> box{layout.panelRowBytes / layout.elementBytes, layout.rows};
  box.resize(rank, 1);
  resources.tensorMap = nv::TensorMapOp::create(
      thread, thread.named(nameOf(pipeline.getLoc(), "ring") + "_map"), view.getBase(), extents,
      strides, box, layout.elementBytes, layout.getSwizzleBytes());
}

AsyncPipelines::PipelineState AsyncPipelines::advance(nv::PipelineOp pipeline, Value cursor) {
  auto& [lastAdvancer, pipelineState] = lastAdvances[{cursor, thread.getBlock()}];
  if (lastAdvancer && lastAdvancer != pipeline) return pipelineState;
  lastAdvancer = pipeline;
  const int stageCount = pipeline.getStages();
  const IntValue stage =
      stageCount == 1 ? thread.i32(0) : thread(thread.get(cursor, thread.i32(0)));
  const IntValue parity = thread(thread.get(cursor, thread.i32(1)));
  // Two stages are the common case, and need one XOR each for the stage and the parity.
  thread.set(cursor, thread.i32(0), stageCount == 2 ? stage ^ 1 : (stage + 1) % stageCount);
  thread.set(cursor, thread.i32(1), parity ^ (stageCount == 2 ? stage : (stage + 1) / stageCount));
  return pipelineState = {stage.named(nameOf(pipeline.getLoc(), "ring") + "_stage"),
                          parity.named("parity")};
}

IntValue AsyncPipelines::getStageAddress(nv::PipelineOp pipeline, IntValue stage) {
  return (thread.shared + *pipeline.getOffset() +
          stage * SharedMemoryLayout(nv::getTileType(pipeline)).getStageBytes())
      .named(nameOf(pipeline.getLoc(), "ring") + "_buffer");
}

IntValue AsyncPipelines::getFullBarrier(nv::PipelineOp pipeline, IntValue stage) {
  return thread.shared + stage * 8 + *pipeline.getBarriers();
}

IntValue AsyncPipelines::getEmptyBarrier(nv::PipelineOp pipeline, IntValue stage) {
  return thread.shared + stage * 8 + (*pipeline.getBarriers() + 8 * pipeline.getStages());
}

void AsyncPipelines::copyWithTma(nv::PipelineOp pipeline, ValueRange indices,
                                 PipelineState pipelineState) {
  const SharedMemoryLayout layout(nv::getTileType(pipeline));
  const Resources& resources = resourcesByPipeline[pipeline];
  // On a new mbarrier, a wait for parity 1 succeeds, so the first use of a stage does not block.
  thread.ptx(kWaitForParity,
             {getEmptyBarrier(pipeline, pipelineState.stage), pipelineState.parity ^ 1});
  const IntValue barrier = getFullBarrier(pipeline, pipelineState.stage),
                 destination = getStageAddress(pipeline, pipelineState.stage);
  thread.ptx({"mbarrier_expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"},
             {barrier, thread.i32(layout.getTileBytes())});
  const int rank = indices.size();
  thread.buildUnrolledLoop(layout.getPanelCount(), "panel", [&](IntValue panel) {
    SmallVector<Value> operands{
        destination + panel * layout.getPanelBytes(), resources.tensorMap, barrier,
        thread(indices[rank - 1]) + panel * (layout.panelRowBytes / layout.elementBytes),
        indices[rank - 2]};
    for (int dim = rank - 3; dim >= 0; --dim)
      operands.push_back(thread(indices[dim]).min(resources.extents[dim] - 1));
    thread.ptx(getTmaLoadInstruction(rank), operands);
  });
}

void AsyncPipelines::lower(nv::CopyAsyncOp copy) {
  auto pipeline = copy.getRing().getDefiningOp<nv::PipelineOp>();
  const PipelineState pipelineState = advance(pipeline, resourcesByPipeline[pipeline].head);
  if (pipeline.getBulk()) return copyWithTma(pipeline, copy.getIndices(), pipelineState);
  GlobalTileAccess access(thread, pipeline.getView(), copy.getIndices(), copy.getPages(),
                          copy.getFirstRow());
  (access.view.getAligned() ? copyChunks : copyElements)(
      thread, access, SharedMemoryLayout(nv::getTileType(pipeline)),
      getStageAddress(pipeline, pipelineState.stage));
}

void AsyncPipelines::lower(nv::StoreSharedOp store) {
  auto pipeline = store.getRing().getDefiningOp<nv::PipelineOp>();
  const SharedMemoryLayout layout(nv::getTileType(pipeline));
  const FragmentLayout fragment = thread.getFragmentLayout(store.getValue());
  const IntValue destination =
      getStageAddress(pipeline, advance(pipeline, resourcesByPipeline[pipeline].head).stage);
  Value words = thread.registersByValue[store.getValue()];
  if (thread.isHopper) {
    const IntValue swizzledOffset =
        layout.getSwizzledOffset(thread.warp * 16 + thread.lane % 16, thread.lane / 16 * 16);
    thread.buildUnrolledLoop(getRegisterCount(words) / 4, "step", [&](IntValue stepIndex) {
      thread.ptx({"stmatrix", "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], $1;"},
                 {destination + layout.advanceOffset(swizzledOffset, thread.i32(0), stepIndex * 32),
                  thread.slice(words, stepIndex * 4, 4)});
    });
    thread.ptx(kProxyFence);
    return;
  }
  const IntValue swizzledOffset =
      layout.getSwizzledOffset(thread.getTileRow(fragment, thread.i32(0)), thread.lane % 4 * 4);
  thread.buildUnrolledLoop(getRegisterCount(words), "n", [&](IntValue n) {
    thread.ptx({"store_shared_u32", "st.shared.u32 [$0], $1;"},
               {destination + layout.advanceOffset(swizzledOffset, fragment.getRow(n * 2) * 8,
                                                   fragment.getColumn(n * 2) * 8),
                thread.get(words, n)});
  });
}

void AsyncPipelines::lower(nv::LoadSharedOp load) {
  const FragmentLayout fragment = thread.getFragmentLayout(load);
  Value result = thread.allocateTile(load);
  if (fragment.rows > 1) {
    Value words = thread.allocate(fragment.size() / 2, thread.getI32Type(), "words");
    thread.buildUnrolledLoop(fragment.columns / 4, "step", [&](IntValue stepIndex) {
      loadMatrixFragment(thread, thread.slice(words, stepIndex * 4, 4), load.getSlot(),
                         load.getTransposed(), thread.warp * 16, thread.i32(0), stepIndex);
    });
    thread.buildUnrolledLoop(getRegisterCount(words), "n", [&](IntValue n) {
      for (int half : {0, 1})
        thread.set(result, n * 2 + half,
                   decodeElement(thread, thread(thread.get(words, n)) / (1 << 16 * half),
                                 nv::getTileType(load.getSlot()).getElementType(),
                                 thread.getF32Type()));
    });
    return;
  }
  const IntValue baseAddress = thread(thread.registersByValue[load.getSlot()]) +
                               thread.getTileColumn(fragment, thread.i32(0)) * 4;
  thread.buildUnrolledLoop(fragment.columns / 2, "pair", [&](IntValue pair) {
    thread.ptx({"load_shared_pair", "ld.shared.v2.f32 $0, [$1];", "="},
               {thread.slice(result, pair * 2, 2), baseAddress + pair * 32});
  });
}

void AsyncPipelines::lower(nv::WaitOp wait) {
  nv::PipelineOp pipeline = nv::getPipelineOp(wait);
  const PipelineState pipelineState = advance(pipeline, resourcesByPipeline[pipeline].tail);
  if (pipeline.getBulk())
    thread.ptx(kWaitForParity,
               {getFullBarrier(pipeline, pipelineState.stage), pipelineState.parity});
  if (!pipeline.getView())
    thread.ptx({"barrier_sync", "bar.sync $0, $1;"},
               {thread.i32(kSharedStoreBarrierId), thread.i32(thread.warpCount * kWarpSize)});
  thread.registersByValue[wait] = getStageAddress(pipeline, pipelineState.stage);
  stageBySlot[wait] = pipelineState.stage;
}

void AsyncPipelines::lower(nv::ReleaseOp release) {
  nv::PipelineOp pipeline = nv::getPipelineOp(release.getSlot());
  if (!pipeline.getBulk()) return;
  // Every lane's ld.shared must complete before TMA overwrites the stage. Consecutive releases
  // share one fence.
  auto wasRead = [](Operation* op) {
    auto other = dyn_cast_if_present<nv::ReleaseOp>(op);
    return other && llvm::any_of(other.getSlot().getUsers(), llvm::IsaPred<nv::LoadSharedOp>);
  };
  if (wasRead(release) && !wasRead(release->getPrevNode())) {
    if (!isa<nv::StoreSharedOp>(release->getPrevNode())) thread.ptx(kProxyFence);
    thread.ptx({"sync_warp", "bar.warp.sync -1;"});
  }
  thread.ptx(
      {"mbarrier_arrive_if_zero",
       "{ .reg .pred p; setp.eq.u32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"},
      {getEmptyBarrier(pipeline, stageBySlot[release.getSlot()]), thread.lane});
}

void AsyncPipelines::lower(nv::BarrierOp) {
  thread.ptx({"cp_async_wait_all", "cp.async.wait_all;"});
  thread.ptx(kSyncThreads);
}

} // namespace attnc
