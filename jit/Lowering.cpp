#include "jit/Lowering.h"

#include "codegen/cpu/CpuCodegen.h"
#include "codegen/cuda/CudaCodegen.h"
#include "codegen/cuda/Printer.h"
#include "ir/import/ImportVariant.h"
#include "support/Errors.h"

#include "mlir/Parser/Parser.h"

using namespace mlir;

namespace attnc {

Lowering::Lowering(LoweringStage currentStage, const Schedule& schedule, const Target& target)
    : currentStage(currentStage), schedule(schedule), target(target) {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.getDiagEngine().registerHandler(
      [this](Diagnostic& diagnostic) { diagnostics += "\n" + diagnostic.str(); });
}

Lowering::Lowering(const Variant& variant, const Schedule& schedule, const Target& target)
    : Lowering(LoweringStage::Imported, schedule, target) {
  module = importVariant(context, variant);
}

Lowering::Lowering(const std::string& text, LoweringStage currentStage, const Schedule& schedule,
                   const Target& target)
    : Lowering(currentStage, schedule, target) {
  module = parseSourceString<ModuleOp>(text, &context);
  if (!module) throw InputError("the IR does not parse:" + diagnostics);
}

void Lowering::advance(LoweringStage to) {
  PassManager passes(&context);
  buildPipeline(passes, currentStage, to, schedule, target);
  if (failed(passes.run(*module))) throw CompilerError("a pass failed:" + diagnostics);
  currentStage = to;
}

std::string Lowering::print(LoweringStage to) {
  advance(to);
  attachSettings(*module, {to, schedule, target});
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream, OpPrintingFlags().printNameLocAsPrefix());
  return text;
}

std::string Lowering::emit(Stage stage) {
  switch (stage) {
  case Stage::Attn: return print(LoweringStage::Attn);
  case Stage::Tile: return print(LoweringStage::Tile);
  case Stage::Nv: return print(LoweringStage::Nv);
  case Stage::Cuda: advance(LoweringStage::Lowered); return printCuda(*module);
  case Stage::Ptx: return compile().ptx;
  case Stage::Vector: return print(LoweringStage::Lowered);
  case Stage::Llvm: advance(LoweringStage::Legalized); return emitLlvm(*module, target);
  }
  throw CompilerError("no such stage");
}

Artifact Lowering::compile() {
  advance(LoweringStage::Legalized);
  return target.isCuda() ? emitCuda(*module, target) : emitCpu(*module, target);
}

} // namespace attnc
