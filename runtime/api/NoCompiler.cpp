// The stubs that attnc::runtime links instead of jit/ and autotune/.
#include "include/attnc/deploy.hpp"
#include "ir/kernel/Compiler.h"

namespace attnc {

const Compiler* getLinkedCompiler() { return nullptr; }

std::vector<Tuned> tune(const Spec& /*spec*/, const TuneOptions& /*options*/) {
  throw SystemError("cannot tune: this library has no compiler");
}

} // namespace attnc
