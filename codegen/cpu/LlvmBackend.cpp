#include "codegen/cpu/LlvmBackend.h"

#include "support/Errors.h"

#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/InstCombine/InstCombine.h"
#include "llvm/Transforms/Scalar/EarlyCSE.h"
#include "llvm/Transforms/Scalar/LICM.h"
#include "llvm/Transforms/Scalar/LoopPassManager.h"
#include "llvm/Transforms/Scalar/LoopRotation.h"
#include "llvm/Transforms/Scalar/SimplifyCFG.h"

using namespace llvm;

namespace attnc {
namespace {

/// The code depends only on `level`, not on the host's CPU model, so hosts can share a cache.
StringRef getTargetFeatures(CpuLevel level) {
  switch (level) {
  case CpuLevel::Portable: return "";
  case CpuLevel::Avx2: return "+avx2,+fma,+f16c,+fast-gather";
  case CpuLevel::Avx512: return "+avx512f,+avx512bw,+avx512dq,+avx512vl";
  case CpuLevel::Avx512Bf16: return "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16";
  }
  return "";
}

std::unique_ptr<TargetMachine> createHostTargetMachine(CpuLevel level) {
  initializeLlvm();
  const Triple host(sys::getProcessTriple());
  std::string errorMessage;
  const llvm::Target* architecture = TargetRegistry::lookupTarget(host, errorMessage);
  if (!architecture) throw SystemError("LLVM cannot compile for this host: " + errorMessage);
  return std::unique_ptr<TargetMachine>(architecture->createTargetMachine(
      host, "generic", getTargetFeatures(level), {}, Reloc::PIC_, CodeModel::Small));
}

/// The loops are already tiled, unrolled and vectorized, so only scalar cleanup passes run.
void optimizeModule(Module& module, TargetMachine& machine) {
  module.setTargetTriple(machine.getTargetTriple());
  module.setDataLayout(machine.createDataLayout());

  LoopAnalysisManager loopAnalyses;
  FunctionAnalysisManager functionAnalyses;
  CGSCCAnalysisManager cgsccAnalyses;
  ModuleAnalysisManager moduleAnalyses;
  PassBuilder builder(&machine);
  builder.registerModuleAnalyses(moduleAnalyses);
  builder.registerFunctionAnalyses(functionAnalyses);
  builder.registerLoopAnalyses(loopAnalyses);
  builder.crossRegisterProxies(loopAnalyses, functionAnalyses, cgsccAnalyses, moduleAnalyses);

  FunctionPassManager passes;
  passes.addPass(EarlyCSEPass());
  passes.addPass(createFunctionToLoopPassAdaptor(LoopRotatePass()));
  passes.addPass(InstCombinePass());
  passes.addPass(SimplifyCFGPass());
  for (Function& function : module)
    if (!function.isDeclaration()) passes.run(function, functionAnalyses);
}

} // namespace

void initializeLlvm() {
  [[maybe_unused]] static const bool failed =
      InitializeNativeTarget() || InitializeNativeTargetAsmPrinter();
}

std::string compileToObject(Module& module, CpuLevel level) {
  const auto machine = createHostTargetMachine(level);
  optimizeModule(module, *machine);
  SmallString<0> object;
  raw_svector_ostream stream(object);
  legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, CodeGenFileType::ObjectFile))
    throw SystemError("LLVM cannot write object code for this host");
  passes.run(module);
  return std::string(object);
}

std::string compileToText(Module& module, CpuLevel level) {
  optimizeModule(module, *createHostTargetMachine(level));
  std::string text;
  raw_string_ostream(text) << module;
  return text;
}

} // namespace attnc
