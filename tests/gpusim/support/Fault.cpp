#include "support/Fault.h"

#include <cstdarg>
#include <cstdio>

namespace gpusim {

const char* nameOf(Rule rule) {
  switch (rule) {
  case Rule::OutOfBounds: return "out-of-bounds";
  case Rule::Misaligned: return "misaligned";
  case Rule::Uninitialised: return "uninitialised";
  case Rule::Race: return "race";
  case Rule::InFlight: return "in-flight";
  case Rule::WgmmaFence: return "wgmma-fence";
  case Rule::ProxyFence: return "proxy-fence";
  case Rule::Mbarrier: return "mbarrier";
  case Rule::Barrier: return "barrier";
  case Rule::Setmaxnreg: return "setmaxnreg";
  case Rule::Divergence: return "divergence";
  case Rule::Deadlock: return "deadlock";
  case Rule::IllegalOperand: return "illegal-operand";
  case Rule::Trap: return "trap";
  case Rule::Unsupported: break;
  }
  return "unsupported";
}

Fault::Fault(Rule rule, const std::string& where, const std::string& what)
    : std::runtime_error(format("gpusim: %s: %s\n  %s", nameOf(rule), what.c_str(), where.c_str())),
      rule(rule) {}

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text(std::vsnprintf(nullptr, 0, pattern, arguments), '\0');
  va_end(arguments);
  va_start(arguments, pattern);
  std::vsnprintf(text.data(), text.size() + 1, pattern, arguments);
  va_end(arguments);
  return text;
}

} // namespace gpusim
