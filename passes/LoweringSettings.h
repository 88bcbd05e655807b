#pragma once

#include "ir/kernel/Schedule.h"

#include "mlir/IR/BuiltinOps.h"

namespace attnc {

/// The stages of a program's lowering, in order.
enum class LoweringStage {
  Imported,  ///< Gradients and tangents are requested, but not yet derived.
  Attn,      ///< After autodiff.
  Tiled,     ///< Tiled, with a loop for each reduction.
  Tile,      ///< After online softmax and mask specialization; still the same for every target.
  Nv,        ///< GPU only: tiles with pipelines, warp roles and MMA instructions.
  Lowered,   ///< One GPU thread's program, or vector code that is blocked for a CPU level.
  Legalized, ///< CPU only: without the instructions that the target lacks.
};

llvm::StringRef getStageName(LoweringStage stage);

/// Everything that the remaining passes depend on, besides the IR.
struct LoweringSettings {
  LoweringStage stage = LoweringStage::Imported;
  Schedule schedule{};
  Target target{.cpu = CpuLevel::Avx2};
};

/// Stores `settings` in the module's attribute `attn.settings`, so that printed IR can be replayed.
void attachSettings(mlir::ModuleOp module, const LoweringSettings& settings);

/// Reads `attn.settings`, then applies `overrides`, each `key=value`. An absent key has its
/// default. Emits an error for an unknown key or an invalid value.
llvm::FailureOr<LoweringSettings> readSettings(mlir::ModuleOp module,
                                               llvm::ArrayRef<std::string> overrides);

} // namespace attnc
