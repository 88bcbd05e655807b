#pragma once

#include "ir/kernel/Artifact.h"
#include "ir/kernel/Schedule.h"

#include <memory>
#include <string>

namespace attnc {

/// A pipeline stage whose code can be printed. The CPU stages are Attn, Tile, Vector and Llvm.
enum class Stage { Attn, Tile, Nv, Cuda, Ptx, Vector, Llvm };

/// An artifact's CPU code, mapped into this process for the lifetime of this object.
class CpuCode {
public:
  virtual ~CpuCode() = default;
  virtual CpuFunction function(const std::string& name) const = 0;
};

/// The interface that the runtime calls on a cache miss. Thread-safe.
class Compiler {
public:
  virtual ~Compiler() = default;

  virtual Artifact compile(const Variant&, const Schedule&, const Target&) const = 0;
  virtual std::string emit(const Variant&, const Schedule&, const Target&, Stage) const = 0;
  /// The `Artifact::toolVersion` of a new compilation. Empty if the tool (NVRTC) is not installed.
  virtual std::string toolVersion(const Target&) const = 0;
  /// The path of the tool's library. Throws SystemError, with the reason, if it is not installed.
  virtual std::string findToolPath(const Target&) const { return {}; }
  virtual std::unique_ptr<CpuCode> load(const Artifact&) const = 0;
};

/// Returns the compiler linked into this library. The full library defines it in jit/.
const Compiler* getLinkedCompiler();

} // namespace attnc
