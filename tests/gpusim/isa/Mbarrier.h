#pragma once

#include "isa/Decoder.h"

namespace gpusim {

/// Who operates on an mbarrier. Copies do so long after their instruction has run.
struct Actor {
  Block& block;
  const Instruction& instruction;
  int thread;

  Actor(Warp& warp, int lane)
      : block(warp.block), instruction(*warp.instruction), thread(warp.firstThread + lane) {}
  [[noreturn]] void fail(const std::string& what) const {
    block.fail(Rule::Mbarrier, thread, instruction, what);
  }
};

/// The mbarrier that `lane` names. Its initialisation must be visible to that lane.
Mbarrier& findMbarrier(Warp& warp, int lane, const Address& address);
/// The same, for use by the async proxy.
Mbarrier& findMbarrierForCopy(Warp& warp, int lane, const Address& address);

void arriveOn(const Actor& actor, Mbarrier& barrier, int64_t count);
/// Raises the count of expected bytes, or lowers it as they land.
void addTransactions(const Actor& actor, Mbarrier& barrier, int64_t bytes);

} // namespace gpusim
