// Any text is refused with an InputError, or gives a spec that is the same after being written out.
#include "include/attnc/attnc.hpp"

#include <cstdlib>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnc::Spec spec;
  try {
    spec = attnc::Spec::parse({reinterpret_cast<const char*>(data), size});
  } catch (const attnc::InputError&) {
    return 0;
  }
  if (attnc::Spec::parse(spec.toJson()) != spec) std::abort();
  if (spec.dtype && spec.headDim) spec.withSampleShape();
  return 0;
}
