#include "passes/Pipeline.h"

#include "ir/dialects/Attn.h"
#include "ir/dialects/Nv.h"
#include "passes/cpu/Passes.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/PassAdaptor.h"
#include "passes/utils/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

#include <functional>
#include <variant>

using namespace mlir;

namespace attnc {
namespace {

LogicalResult canonicalize(ModuleOp module, const Schedule&) {
  MLIRContext* context = module.getContext();
  RewritePatternSet patterns(context);
  scf::IfOp::getCanonicalizationPatterns(patterns, context);
  return applyPatternsGreedily(module, std::move(patterns));
}

bool always(const Schedule&) { return true; }
bool onCpu(const Schedule& schedule) { return schedule.mmaKind == MmaKind::Vector; }
bool onGpu(const Schedule& schedule) { return !onCpu(schedule); }
bool withMmaSync(const Schedule& schedule) { return schedule.mmaKind == MmaKind::MmaSync; }
bool withWgmma(const Schedule& schedule) { return schedule.mmaKind == MmaKind::Wgmma; }
bool withOverlap(const Schedule& schedule) {
  return withWgmma(schedule) && schedule.overlapSoftmaxWithMma;
}
bool withBlockMask(const Schedule& schedule) { return schedule.buildBlockMask; }
bool withSplitKv(const Schedule& schedule) { return schedule.splitKv; }
bool withPromotedAccumulator(const Schedule& schedule) { return schedule.promoteAccumulator; }

using SchedulePass = LogicalResult (*)(ModuleOp, const Schedule&);
using CpuPass = LogicalResult (*)(ModuleOp, CpuLevel);

struct PassEntry {
  LoweringStage stage;
  StringLiteral name;
  std::variant<SchedulePass, CpuPass> run;
  bool (*applies)(const Schedule&) = always;
};

constexpr PassEntry kPipeline[] = {
    // First, so that the backward recomputes the very logits whose statistics the forward saved.
    {LoweringStage::Attn, "fold-scale", foldScale},
    {LoweringStage::Attn, "reverse-mode-autodiff", reverseModeAutodiff},
    {LoweringStage::Attn, "forward-mode-autodiff", forwardModeAutodiff},
    {LoweringStage::Attn, "rematerialize", rematerialize},
    {LoweringStage::Attn, "hoist-scalars", hoistScalars},
    {LoweringStage::Tiled, "partition-kernels", partitionKernels},
    {LoweringStage::Tiled, "tile", tileProgram},
    // Fusion needs loops of equal bounds, so it comes before the masks narrow them.
    {LoweringStage::Tile, "online-softmax", onlineSoftmax},
    {LoweringStage::Tile, "build-block-mask", buildBlockMask, withBlockMask},
    {LoweringStage::Tile, "specialize-masks", specializeMasks},
    // After the empty tiles have gone, so that the splits are equal.
    {LoweringStage::Tile, "split-kv", splitKv, withSplitKv},
    {LoweringStage::Nv, "decompose-to-maps", decomposeToMaps},
    {LoweringStage::Nv, "linearize-grid", linearizeGrid},
    {LoweringStage::Nv, "canonicalize-if", canonicalize},
    {LoweringStage::Nv, "rescale-f16-underflow", rescaleF16Underflow, withPromotedAccumulator},
    {LoweringStage::Nv, "promote-to-shared-memory", promoteToSharedMemory, onGpu},
    {LoweringStage::Nv, "defer-lane-reductions", deferLaneReductions, onGpu},
    {LoweringStage::Nv, "schedule-tiles", scheduleTiles, onGpu},
    {LoweringStage::Nv, "pipeline-cp-async", pipelineCpAsync, withMmaSync},
    {LoweringStage::Nv, "specialize-warps", specializeWarps, withWgmma},
    // After the copies have left, so that only the consumers' loop is rotated.
    {LoweringStage::Nv, "pipeline-mma", pipelineMma, withOverlap},
    {LoweringStage::Nv, "reorder-async-mma", reorderAsyncMma, withOverlap},
    // A loop is split only now, so that its pipeline runs on from one half into the other.
    {LoweringStage::Nv, "split-masked-loops", splitMaskedLoops},
    {LoweringStage::Nv, "canonicalize-if", canonicalize},
    {LoweringStage::Nv, "fuse-maps", fuseMaps},
    {LoweringStage::Nv, "allocate-shared-memory", allocateSharedMemory, onGpu},
    {LoweringStage::Lowered, "distribute", distribute, onGpu},

    {LoweringStage::Lowered, "cpu-transpose-mask-reductions", cpu::transposeMaskReductions, onCpu},
    // Promotion removes truncations, so it comes before fusion counts the users of a tile.
    {LoweringStage::Lowered, "cpu-promote-matmul-operands", cpu::promoteMatmulOperands, onCpu},
    {LoweringStage::Lowered, "cpu-fuse-elementwise", cpu::fuseElementwise, onCpu},
    {LoweringStage::Lowered, "cpu-mark-skippable-matmuls", cpu::markSkippableMatmuls, onCpu},
    // Expanded on scalars, so that each operation is applied to several vectors before the next.
    {LoweringStage::Lowered, "cpu-expand-math", cpu::expandMath, onCpu},
    {LoweringStage::Lowered, "cpu-expand-integers", cpu::expandIntegers, onCpu},
    {LoweringStage::Lowered, "cpu-hoist-invariants", cpu::hoistInvariants, onCpu},
    {LoweringStage::Lowered, "cpu-vectorize", cpu::vectorize, onCpu},
    {LoweringStage::Legalized, "cpu-legalize-float16", cpu::legalizeFloat16, onCpu},
};

LogicalResult runEntry(const PassEntry& entry, ModuleOp module, const LoweringSettings& settings) {
  if (const auto* run = std::get_if<CpuPass>(&entry.run))
    return (*run)(module, settings.target.cpu);
  return std::get<SchedulePass>(entry.run)(module, settings.schedule);
}

auto selectEntries(const LoweringSettings& settings, LoweringStage to) {
  return llvm::filter_to_vector(kPipeline, [&](const PassEntry& entry) {
    return settings.stage < entry.stage && entry.stage <= to && entry.applies(settings.schedule);
  });
}

LogicalResult lowerTo(LoweringStage to, ModuleOp module, LoweringSettings settings) {
  for (const PassEntry& entry : selectEntries(settings, to))
    if (failed(runEntry(entry, module, settings))) return failure();
  settings.stage = std::max(settings.stage, to);
  attachSettings(module, settings);
  return success();
}

void registerAllDialects(DialectRegistry& registry) {
  registerDialects(registry);
  registerCpuDialects(registry);
}

} // namespace

void registerDialects(DialectRegistry& registry) {
  registry.insert<attn::AttnDialect, tile::TileDialect, nv::NvDialect, arith::ArithDialect,
                  math::MathDialect, scf::SCFDialect>();
}

void registerCpuDialects(DialectRegistry& registry) {
  registry.insert<arith::ArithDialect, LLVM::LLVMDialect, math::MathDialect, scf::SCFDialect,
                  vector::VectorDialect>();
}

void buildPipeline(OpPassManager& passes, LoweringStage from, LoweringStage to,
                   const Schedule& schedule, const Target& target) {
  const LoweringSettings settings{from, schedule, target};
  for (const PassEntry& entry : selectEntries(settings, to))
    passes.addPass(std::make_unique<PassAdaptor>(
        entry.name, [=](ModuleOp module) { return runEntry(entry, module, settings); },
        std::holds_alternative<CpuPass>(entry.run) ? registerCpuDialects : registerDialects));
}

void registerPasses(const std::vector<std::string>& overrides) {
  const auto addFlag = [&overrides](const Twine& flag, auto run) {
    const auto runWithSettings = [&overrides, run](ModuleOp module) {
      const auto settings = readSettings(module, overrides);
      return failure(failed(settings) || failed(run(module, *settings)));
    };
    registerPass([name = flag.str(), runWithSettings] {
      return std::make_unique<PassAdaptor>(name, runWithSettings, registerAllDialects);
    });
  };
  for (const PassEntry& entry : kPipeline) {
    addFlag(entry.name, std::bind_front(runEntry, entry));
    addFlag("lower-to-" + getStageName(entry.stage), std::bind_front(lowerTo, entry.stage));
  }
}

} // namespace attnc
