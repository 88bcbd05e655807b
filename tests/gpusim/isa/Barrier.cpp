// Named barriers, fences and setmaxnreg.

#include "isa/Decoder.h"

namespace gpusim {
namespace {

using Deliver = void (*)(Warp&, const NamedBarrier&);

void deliverToAll(Warp& warp, uint32_t value) {
  for (const int lane : EachLane{warp.active}) warp.setResult(0, lane, value);
}

/// The results of bar.red: popc, and, or.
constexpr Deliver reductions[] = {
    [](Warp& warp, const NamedBarrier& b) { deliverToAll(warp, b.votes); },
    [](Warp& warp, const NamedBarrier& b) { deliverToAll(warp, b.votes == b.voters); },
    [](Warp& warp, const NamedBarrier& b) { deliverToAll(warp, b.votes != 0); }};

void arrive(Warp& warp, bool waits, bool counted, Deliver deliver) {
  Block& block = warp.block;
  const int lane = firstLane(warp.active);
  const uint32_t id = warp.uniform(0), expected = counted ? warp.uniform(1) : 0;
  if (id >= block.barriers.size())
    warp.fail(Rule::Barrier, lane, format("there is no barrier %u", id));
  if (counted && (expected == 0 || expected % warpSize))
    warp.fail(Rule::Barrier, lane, format("%u threads are not a number of whole warps", expected));

  NamedBarrier& barrier = block.barriers[id];
  const auto threads = [&](uint32_t count) { return count ? count : block.launch.warps() * 32; };
  if (barrier.arrived && threads(barrier.expected) != threads(expected))
    warp.fail(Rule::Barrier, lane,
              format("barrier %u is waiting for %u threads, not %u", id, threads(barrier.expected),
                     threads(expected)));
  if (!waits && hasLane(barrier.passingWarps, warp.index))
    warp.fail(Rule::Barrier, lane,
              format("the warp arrives at barrier %u again before it has completed", id));

  barrier.expected = expected;
  barrier.arrived += warpSize;
  (waits ? barrier.waitingWarps : barrier.passingWarps) |= laneBit(warp.index);
  barrier.deliver = deliver;
  if (deliver) {
    barrier.voters += std::popcount(warp.active);
    barrier.votes += std::popcount(warp.active & warp.predicate(counted ? 2 : 1));
  }
  warp.clock.release(warp.active, barrier.clock);
  if (waits) warp.sleep(barrier.generation, Warp::Wake::Continue);
  block.noteProgress();
  block.tryRelease(barrier);
}

void decodeNamedBarrier(Decoder& d) {
  if (d.take("warp")) {
    d.expect("sync");
    d.memberMask(0);
    d.instruction.meetsAnywhere = true;
    d.instruction.run = [](Warp&) {}; // Gathering the lanes is what orders them.
    return;
  }
  enum Mode { Sync, Arrive, Reduce };
  d.take("cta");
  d.take("aligned");
  const int mode = d.expectOneOf({"sync", "arrive", "red"}), first = mode == Reduce ? 1 : 0;
  const bool counted = d.operandCount() > 1 + 2 * first;
  if (mode == Arrive && !counted) d.reject("an arrival needs a thread count");
  d.source(first, b32);
  if (counted) d.source(first + 1, b32);
  Deliver deliver = nullptr;
  if (mode == Reduce) {
    deliver = reductions[d.expectOneOf({"popc", "and", "or"})];
    d.result(0, d.takeType());
    d.source(d.operandCount() - 1, pred);
  }
  d.instruction.gather = Gather::Surviving;
  d.instruction.run = [=](Warp& warp) { arrive(warp, mode != Arrive, counted, deliver); };
}

void fenceMbarrierInits(Warp& warp) {
  for (auto& [address, barrier] : warp.block.mbarriers) {
    const int lane = barrier.initThread - warp.firstThread;
    if (lane >= 0 && lane < warpSize && hasLane(warp.active, lane)) barrier.initFenced = true;
  }
}

void decodeFence(Decoder& d) {
  d.skipHints();
  d.take("gl");
  d.takeOneOf({"sc", "acq_rel", "acquire", "release"});
  if (d.take("proxy")) {
    d.requireSm(90);
    const bool async = d.expectOneOf({"tensormap::generic", "async"});
    if (async && d.takeSpace() != Space::Global)
      d.instruction.run = [](Warp& warp) { warp.clock.proxyFence(warp.active); };
    else
      d.instruction.run = [](Warp&) {}; // Ordering in global memory is not checked.
  } else if (d.take("mbarrier_init")) {
    d.requireSm(90);
    d.instruction.run = fenceMbarrierInits;
  } else {
    d.instruction.run = [](Warp& warp) {
      warp.clock.release(warp.active, warp.block.flagClock);
      warp.clock.acquire(warp.active, warp.block.flagClock);
    };
  }
}

void setRegisterLimit(Warp& warp, bool increase, int count) {
  Block& block = warp.block;
  const auto fail = [&](const std::string& what) { warp.fail(Rule::Setmaxnreg, 0, what); };
  if (count < 24 || count > 256 || count % 8)
    fail(format("%d is not a multiple of 8 from 24 to 256", count));
  if (!block.kernel.entryRegisters())
    fail("ptxas ignores it, because the kernel has neither .maxnreg nor both a thread bound and "
         ".minnctapersm");
  if (block.launch.warps() < (warp.index / Warpgroup::warps + 1) * Warpgroup::warps)
    fail("the warpgroup is incomplete");
  if (increase ? count < warp.registerLimit : count > warp.registerLimit)
    fail(format("it cannot %s from %d registers to %d", increase ? "increase" : "decrease",
                warp.registerLimit, count));

  // The four warps may be in different branches, as Triton's are, but must ask for the same.
  std::vector<Warpgroup::RegisterChange>& changes = warp.warpgroup().registerChanges;
  if (warp.registerChanges == changes.size()) changes.push_back({warp.instruction, count});
  if (const auto& other = changes[warp.registerChanges]; other.count != count)
    fail(format("another warp of the warpgroup asked for %d registers at line %d", other.count,
                other.instruction->line));

  const int spare = static_cast<int>(block.spareRegisters) + warp.registerLimit - count;
  if (spare < 0) return warp.sleep(block.spareRegisters, Warp::Wake::Repeat);
  block.spareRegisters = spare;
  warp.registerLimit = count;
  ++warp.registerChanges;
}

void decodeRegisterLimit(Decoder& d) {
  if (!d.targetIsArchSpecific()) d.reject("setmaxnreg needs a target such as sm_90a");
  const bool increase = d.expectOneOf({"dec", "inc"});
  for (const char* modifier : {"sync", "aligned", "u32"}) d.expect(modifier);
  const auto count = static_cast<int>(d.literal(0));
  d.instruction.gather = Gather::All;
  d.instruction.run = [=](Warp& warp) { setRegisterLimit(warp, increase, count); };
}

} // namespace

bool decodeBarrier(Decoder& d) {
  const std::string& op = d.opcode();
  if (op == "bar" || op == "barrier")
    decodeNamedBarrier(d);
  else if (op == "fence" || op == "membar")
    decodeFence(d);
  else if (op == "setmaxnreg")
    decodeRegisterLimit(d);
  else
    return false;
  return true;
}

} // namespace gpusim
