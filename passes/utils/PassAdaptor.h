#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace attnc {

/// Wraps a function of a module as a pass.
class PassAdaptor : public mlir::PassWrapper<PassAdaptor, mlir::OperationPass<mlir::ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(PassAdaptor)

  /// `addDialects` registers the dialects of the ops that `run` creates.
  PassAdaptor(llvm::StringRef name, std::function<mlir::LogicalResult(mlir::ModuleOp)> run,
              void (*addDialects)(mlir::DialectRegistry&))
      : name(name), run(std::move(run)), addDialects(addDialects) {}

  llvm::StringRef getName() const override { return name; }
  llvm::StringRef getArgument() const override { return name; }
  void getDependentDialects(mlir::DialectRegistry& registry) const override {
    addDialects(registry);
  }
  void runOnOperation() override {
    if (mlir::failed(run(getOperation()))) signalPassFailure();
  }

private:
  std::string name;
  std::function<mlir::LogicalResult(mlir::ModuleOp)> run;
  void (*addDialects)(mlir::DialectRegistry&);
};

} // namespace attnc
