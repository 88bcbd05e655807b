// Runs attnc's passes on textual IR, for tests and for inspecting the result of one pass.

#include "passes/Pipeline.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"

int main(int argc, char** argv) {
  namespace cl = llvm::cl;
  static std::vector<std::string> overrides;
  const cl::list<std::string, std::vector<std::string>> option(
      "set", cl::desc("Override entries of the module's attn.settings"),
      cl::value_desc("key=value,..."), cl::CommaSeparated, cl::location(overrides));

  mlir::DialectRegistry registry;
  attnc::registerDialects(registry);
  attnc::registerCpuDialects(registry);
  attnc::registerPasses(overrides);
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "attnc's passes\n", registry));
}
