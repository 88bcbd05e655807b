#include "isa/Mbarrier.h"

#include <cinttypes>

namespace gpusim {
namespace {

constexpr int64_t countLimit = 1 << 20;
constexpr uint32_t objectBytes = 8;

uint32_t locateObject(Warp& warp, int lane, const Address& address) {
  const Location location = warp.block.locate(warp, lane, address.space, address.of(warp, lane),
                                              objectBytes, objectBytes);
  if (location.space != Space::Shared)
    Actor(warp, lane).fail("the address is not in shared memory");
  return location.address;
}

void completePhaseIfDone(const Actor& actor, Mbarrier& barrier) {
  if (barrier.pending || barrier.transactions) return;
  for (const Warp& warp : actor.block.warps)
    if (const Instruction* wait = warp.sleeperOn(barrier.phase, barrier.phase - 1))
      actor.fail(format("this completes a second phase while warp %d still waits at line %d, so "
                        "that wait misses its parity",
                        warp.index, wait->line));
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.released = barrier.arrivals;
  barrier.released.observe(barrier.agent, barrier.phase);
}

void initialise(Warp& warp, int lane, const Address& address) {
  const uint32_t at = locateObject(warp, lane, address), count = warp.value(1, lane);
  if (count < 1 || count >= countLimit)
    Actor(warp, lane).fail(format("the count %u is not from 1 to 2^20 - 1", count));
  // The record stays pending, so any ordinary access to these bytes is reported.
  Access access = warp.access(Access::Mbarrier, laneBit(lane));
  access.epoch = Access::pending;
  warp.block.shared.touch(warp, laneBit(lane), access, at, objectBytes);
  std::memset(warp.block.shared.at(at).defined, 0, objectBytes);

  Mbarrier& barrier = warp.block.mbarriers[at];
  barrier = {.valid = true,
             .agent = barrier.agent ? barrier.agent
                                    : warp.block.shared.addAgent(format("mbarrier %#x", at)),
             .phase = barrier.phase,
             .firstPhase = barrier.phase,
             .observedPhases = barrier.phase,
             .expected = static_cast<int>(count),
             .pending = static_cast<int>(count),
             .initThread = warp.firstThread + lane,
             .initEpoch = warp.clock.epoch()};
}

void invalidate(Warp& warp, int lane, const Address& address) {
  Mbarrier& barrier = findMbarrier(warp, lane, address);
  if (barrier.loadsInFlight || barrier.lastLoadPhase > barrier.observedPhases)
    Actor(warp, lane).fail("a copy that signals this mbarrier has not been awaited");
  barrier.valid = false;
  warp.block.shared.forgetMbarrier(locateObject(warp, lane, address));
}

void decodeArrive(Decoder& d, bool drops) {
  const bool expects = d.take("expect_tx"), releases = d.takeOneOf({"release", "relaxed"}) < 1;
  if (expects) d.requireSm(90);
  d.result(0, b64);
  const Address address = d.address(1, d.takeSpace());
  d.source(d.operandCount() > 2 ? d.operand(2) : Expr{.kind = Expr::Integer, .value = 1}, b32);
  d.instruction.run = [=](Warp& warp) {
    const Mbarrier* releasedTo = nullptr;
    for (const int lane : EachLane{warp.active}) {
      const Actor actor(warp, lane);
      Mbarrier& barrier = findMbarrier(warp, lane, address);
      if (releases && &barrier != releasedTo) {
        const auto same = [&](int i) { return address.of(warp, i) == address.of(warp, lane); };
        warp.clock.release(warp.active & lanesWhere(same), barrier.arrivals);
        releasedTo = &barrier;
      }
      const int64_t operand = warp.source(1)[lane], count = expects ? 1 : operand;
      warp.setResult(0, lane, barrier.phase - barrier.firstPhase);
      if (expects) addTransactions(actor, barrier, operand);
      if (drops) barrier.expected -= static_cast<int>(count);
      arriveOn(actor, barrier, count);
    }
  };
}

void wait(Warp& warp, const Address& address, bool acquires) {
  Lanes passed = 0;
  Mbarrier* blocker = nullptr;
  for (Lanes rest = warp.active; rest;) {
    const int lane = firstLane(rest);
    const Lanes alike =
        rest & warp.clock.viewOf(lane).lanes & lanesWhere([&](int i) {
          return warp.value(0, i) == warp.value(0, lane) && warp.value(1, i) == warp.value(1, lane);
        });
    rest &= ~alike;
    // The lane that initialised the barrier knows more of it than the others do.
    if (!std::has_single_bit(alike)) findMbarrier(warp, firstLane(alike & (alike - 1)), address);
    Mbarrier& barrier = findMbarrier(warp, lane, address);
    if (!warp.instruction->sources[1].wide() && warp.value(1, lane) > 1)
      Actor(warp, lane).fail(format("the parity is %" PRIu64 ", not 0 or 1", warp.value(1, lane)));
    if (((barrier.phase - barrier.firstPhase) & 1) == (warp.value(1, lane) & 1)) {
      blocker = &barrier;
      continue;
    }
    passed |= alike;
    barrier.observedPhases = barrier.phase;
    warp.block.shared.markAwaited(barrier.agent, barrier.phase);
    if (acquires) warp.clock.acquire(alike, barrier.released);
  }

  // The first try fails, as a wait that times out would; a second sleeps until the phase ends.
  if (!passed) {
    const Warp::Poll poll{warp.instruction, blocker, blocker->phase};
    if (std::exchange(warp.failedPoll, poll) == poll)
      return warp.sleep(blocker->phase, Warp::Wake::RepeatOrTimeOut);
  }
  warp.writePredicate(0, passed);
}

void decodeWait(Decoder& d) {
  const bool acquires = d.takeOneOf({"acquire", "relaxed"}) < 1;
  d.result(0, pred);
  const Address address = d.address(1, d.takeSpace());
  d.source(2, d.take("parity") ? b32 : b64);
  d.instruction.run = [=](Warp& warp) { wait(warp, address, acquires); };
}

} // namespace

Mbarrier& findMbarrier(Warp& warp, int lane, const Address& address) {
  const uint32_t at = locateObject(warp, lane, address);
  const auto found = warp.block.mbarriers.find(at);
  if (found == warp.block.mbarriers.end() || !found->second.valid)
    Actor(warp, lane).fail(format("no mbarrier has been initialised at shared address %#x", at));
  Mbarrier& barrier = found->second;
  if (barrier.initThread != warp.firstThread + lane &&
      !warp.clock.viewOf(lane).clock.hasSeen(barrier.initThread, barrier.initEpoch))
    Actor(warp, lane)
        .fail(format("this use of mbarrier %#x is not ordered after its "
                     "initialisation by thread %d",
                     at, barrier.initThread));
  return barrier;
}

Mbarrier& findMbarrierForCopy(Warp& warp, int lane, const Address& address) {
  Mbarrier& barrier = findMbarrier(warp, lane, address);
  if (!barrier.initFenced &&
      warp.clock.viewOf(lane).clock.fenced[barrier.initThread] < barrier.initEpoch &&
      !warp.block.launch.options.allows(Exemption::MbarrierInitFence))
    warp.fail(Rule::ProxyFence, lane,
              "neither fence.mbarrier_init nor fence.proxy.async follows the initialisation of "
              "the mbarrier that this copy signals");
  return barrier;
}

void arriveOn(const Actor& actor, Mbarrier& barrier, int64_t count) {
  if (count < 1 || count > barrier.pending)
    actor.fail(format("%" PRId64 " arrive, but the phase lacks %d of its %d", count,
                      barrier.pending, barrier.expected));
  if (barrier.observedPhases < barrier.phase &&
      !actor.block.launch.options.allows(Exemption::UnobservedPhase))
    actor.fail(format("this arrives in phase %u before any wait has seen the previous phase end",
                      barrier.phase - barrier.firstPhase));
  barrier.pending -= static_cast<int>(count);
  actor.block.noteProgress();
  completePhaseIfDone(actor, barrier);
}

void addTransactions(const Actor& actor, Mbarrier& barrier, int64_t bytes) {
  const int64_t total = barrier.transactions + bytes;
  if (std::abs(total) >= countLimit)
    actor.fail(format("the transaction count %" PRId64 " is beyond 2^20 - 1", total));
  barrier.transactions = static_cast<int>(total);
  completePhaseIfDone(actor, barrier);
}

bool decodeMbarrier(Decoder& d) {
  if (d.opcode() != "mbarrier") return false;
  enum Operation { Arrive, ArriveDrop, TestWait, TryWait, Init, Inval, ExpectTx, CompleteTx };
  const int operation = d.expectOneOf({"arrive", "arrive_drop", "test_wait", "try_wait", "init",
                                       "inval", "expect_tx", "complete_tx"});
  d.requireSm(operation == TryWait || operation >= ExpectTx ? 90 : 80);
  d.skipHints();
  d.expect("b64");
  if (operation <= ArriveDrop) {
    decodeArrive(d, operation == ArriveDrop);
  } else if (operation <= TryWait) {
    decodeWait(d);
  } else {
    d.take("relaxed");
    const Address address = d.address(0, d.takeSpace());
    if (operation != Inval) d.source(1, b32);
    d.instruction.run = [=](Warp& warp) {
      for (const int lane : EachLane{warp.active}) {
        if (operation == Init)
          initialise(warp, lane, address);
        else if (operation == Inval)
          invalidate(warp, lane, address);
        else
          addTransactions(Actor(warp, lane), findMbarrier(warp, lane, address),
                          int64_t{warp.source(1)[lane]} * (operation == ExpectTx ? 1 : -1));
      }
    };
  }
  return true;
}

} // namespace gpusim
