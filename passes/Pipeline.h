#pragma once

#include "passes/LoweringSettings.h"

#include "mlir/Pass/PassManager.h"

namespace attnc {

void registerDialects(mlir::DialectRegistry& registry);
/// Adds the dialects that vector code uses.
void registerCpuDialects(mlir::DialectRegistry& registry);

/// Adds the passes that lead from one stage to a later one.
void buildPipeline(mlir::OpPassManager& passes, LoweringStage from, LoweringStage to,
                   const Schedule& schedule, const Target& target);

/// Makes each pass a flag of attnc-opt, and adds `--lower-to-STAGE` for each stage. They take their
/// settings from the module, and from `overrides`, which is read when they run.
void registerPasses(const std::vector<std::string>& overrides);

} // namespace attnc
