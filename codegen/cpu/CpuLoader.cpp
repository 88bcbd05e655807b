#include "codegen/cpu/CpuCodegen.h"
#include "codegen/cpu/LlvmBackend.h"
#include "support/Errors.h"

#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"

#include <cmath>
#include <map>

using namespace llvm;

namespace attnc {
namespace {

class LinkedCode final : public CpuCode {
public:
  explicit LinkedCode(const Artifact& artifact) {
    initializeLlvm();
    // Use no ORC platform, and expose only the process symbols that are listed below.
    jit = unwrap(orc::LLJITBuilder()
                     .setPlatformSetUp(orc::setUpInactivePlatform)
                     .setLinkProcessSymbolsByDefault(false)
                     .create());
    jit->getExecutionSession().setErrorReporter(
        [this](Error error) { sessionErrors += "; " + toString(std::move(error)); });
    defineSymbols<float(float)>({{"sinf", sinf}, {"cosf", cosf}, {"floorf", floorf}});
    defineSymbols<double(double)>({{"sin", sin}, {"cos", cos}, {"floor", floor}});
    defineSymbols<float(float, float)>({{"powf", powf}, {"fmodf", fmodf}});
    defineSymbols<double(double, double)>({{"pow", pow}, {"fmod", fmod}});
    throwIfError(jit->addObjectFile(MemoryBuffer::getMemBufferCopy(artifact.binary)));
    for (const Kernel& kernel : artifact.kernels)
      functions[kernel.name] = unwrap(jit->lookup(kernel.name)).toPtr<CpuFunction>();
  }

  CpuFunction function(const std::string& name) const override { return functions.at(name); }

private:
  template <typename Function>
  void defineSymbols(std::initializer_list<std::pair<StringRef, Function*>> library) {
    orc::SymbolMap symbols;
    for (const auto& [name, function] : library)
      symbols[jit->mangleAndIntern(name)] =
          orc::ExecutorSymbolDef::fromPtr(function, JITSymbolFlags::Exported);
    throwIfError(jit->getMainJITDylib().define(orc::absoluteSymbols(std::move(symbols))));
  }

  void throwIfError(Error error) const {
    if (error)
      throw SystemError("cannot load a CPU kernel: " + toString(std::move(error)) + sessionErrors);
  }

  template <typename T> T unwrap(Expected<T> result) const {
    throwIfError(result.takeError());
    return std::move(*result);
  }

  std::string sessionErrors;
  std::unique_ptr<orc::LLJIT> jit;
  std::map<std::string, CpuFunction> functions;
};

} // namespace

std::unique_ptr<CpuCode> loadCpuCode(const Artifact& artifact) {
  return std::make_unique<LinkedCode>(artifact);
}

} // namespace attnc
