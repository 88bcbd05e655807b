#pragma once

#include "ir/kernel/Compiler.h"
#include "passes/Pipeline.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace attnc {

/// Lowers one program for one target. Each has a context of its own, so that compiles share
/// nothing and start no threads.
class Lowering {
public:
  Lowering(const Variant& variant, const Schedule& schedule, const Target& target);
  /// Starts from IR in text, which is at `currentStage`.
  Lowering(const std::string& text, LoweringStage currentStage, const Schedule& schedule,
           const Target& target);

  /// Runs the passes up to `to` and returns the IR, with its settings as a module attribute.
  std::string print(LoweringStage to);
  std::string emit(Stage stage);
  Artifact compile();

private:
  Lowering(LoweringStage currentStage, const Schedule& schedule, const Target& target);
  void advance(LoweringStage to);

  LoweringStage currentStage;
  Schedule schedule;
  Target target;
  std::string diagnostics;
  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  mlir::OwningOpRef<mlir::ModuleOp> module;
};

} // namespace attnc
