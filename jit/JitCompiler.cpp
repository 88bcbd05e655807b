#include "codegen/cpu/CpuCodegen.h"
#include "codegen/cuda/Nvrtc.h"
#include "jit/Lowering.h"

namespace attnc {
namespace {

class JitCompiler final : public Compiler {
  Artifact compile(const Variant& variant, const Schedule& schedule,
                   const Target& target) const override {
    return Lowering(variant, schedule, target).compile();
  }

  std::string emit(const Variant& variant, const Schedule& schedule, const Target& target,
                   Stage stage) const override {
    return Lowering(variant, schedule, target).emit(stage);
  }

  std::string toolVersion(const Target& target) const override {
    return target.isCuda() ? getNvrtcVersion(target) : "";
  }

  std::string findToolPath(const Target& target) const override {
    return target.isCuda() ? findNvrtc(target).path : "";
  }

  std::unique_ptr<CpuCode> load(const Artifact& artifact) const override {
    return loadCpuCode(artifact);
  }
};

} // namespace

const Compiler* getLinkedCompiler() {
  static const JitCompiler compiler;
  return &compiler;
}

} // namespace attnc
