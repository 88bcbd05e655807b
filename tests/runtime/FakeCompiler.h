#pragma once

#include "ir/kernel/Compiler.h"

#include <atomic>
#include <bit>
#include <functional>

namespace attnc::test {

/// Its kernels record the scale that they are launched with, and touch no tensor.
struct FakeCompiler final : Compiler {
  static constexpr int64_t kWorkspaceBytes = 4096;
  static inline thread_local double lastScale = 0;

  std::string version;
  std::function<void()> duringCompile = [] {};
  mutable std::atomic<int> compiles = 0;

  Artifact compile(const Variant& variant, const Schedule&, const Target& target) const override {
    ++compiles;
    duringCompile();
    const Argument scale{Argument::Kind::F64, {LaunchExpression::Op::Parameter, 1}};
    return {.target = target,
            .parameters = {kProcessorCountParameter, "scale"},
            .kernels = {{.name = "record", .arguments = {scale}, .blocks = {.value = 1}}},
            .binary = std::string(100'000, '\xA5'),
            .toolVersion = version,
            .workspaceBytes = {.value = variant.backward ? kWorkspaceBytes : 0}};
  }

  std::string emit(const Variant&, const Schedule&, const Target&, Stage) const override {
    return {};
  }

  std::string toolVersion(const Target&) const override { return version; }

  std::unique_ptr<CpuCode> load(const Artifact&) const override {
    struct Code final : CpuCode {
      CpuFunction function(const std::string&) const override {
        return [](const int64_t* arguments, int64_t, void*) {
          lastScale = std::bit_cast<double>(arguments[0]);
        };
      }
    };
    return std::make_unique<Code>();
  }
};

} // namespace attnc::test
