#pragma once

#include <stdexcept>
#include <string>

namespace gpusim {

/// The kinds of report. docs/simulator.md describes each.
enum class Rule {
  OutOfBounds,
  Misaligned,
  Uninitialised,
  Race,
  InFlight,
  WgmmaFence,
  ProxyFence,
  Mbarrier,
  Barrier,
  Setmaxnreg,
  Divergence,
  Deadlock,
  IllegalOperand,
  Trap,
  Unsupported,
};

const char* nameOf(Rule rule);

/// A kernel broke a rule, or uses something that the simulator does not model.
struct Fault : std::runtime_error {
  Fault(Rule rule, const std::string& where, const std::string& what);
  Rule rule;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

} // namespace gpusim
