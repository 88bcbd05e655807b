#include "machine/Block.h"

#include <algorithm>

namespace gpusim {
namespace {

template <class T> void blend(T* into, const T* values, Lanes lanes) {
  if (lanes == allLanes)
    std::memmove(into, values, warpSize * sizeof(T));
  else
    for (const int lane : EachLane{lanes}) into[lane] = values[lane];
}

} // namespace

Warp::Warp(Block& block, int index, RegisterFile& registers)
    : block(block), index(index), firstThread(index * warpSize), registers(registers),
      clock(firstThread, block.launch.warps() * warpSize),
      live(lanesWhere([&](int lane) { return firstThread + lane < block.launch.threads(); })),
      registerLimit(block.kernel.entryRegisters()), paths{{0, live}} {
  registers.reset(block.kernel);
  for (int lane = 0; lane < warpSize; ++lane) {
    const ThreadPlace place = block.placeOf(firstThread + lane);
    for (const Kernel::Special& special : block.kernel.specials) {
      registers.set(special.operand, lane, special.value(place, special.axis));
      registers.states[special.operand.slot].undefined = 0;
    }
  }
}

Warpgroup& Warp::warpgroup() const { return block.warpgroups[index / Warpgroup::warps]; }

void Warp::fail(Rule rule, int lane, const std::string& what) const {
  block.fail(rule, firstThread + lane, *instruction, what);
}

Lanes Warp::lanesOf(Operand predicate) const {
  const uint32_t* values = registers.lanesOf<uint32_t>(predicate);
  const Lanes lanes = lanesWhere([&](int lane) { return values[lane] & 1; });
  return predicate.negated ? ~lanes : lanes;
}

uint64_t Warp::uniform(int i) const {
  const uint64_t common = value(i, firstLane(active));
  for (const int lane : EachLane{active})
    if (value(i, lane) != common)
      fail(Rule::Divergence, lane,
           "the lanes of the warp give this instruction different operands");
  return common;
}

void Warp::writeResult(int i, const uint32_t* values) {
  blend(registers.lanesOf<uint32_t>(instruction->results[i]), values, active);
}

void Warp::writeResult(int i, const uint64_t* values) {
  blend(registers.lanesOf<uint64_t>(instruction->results[i]), values, active);
}

void Warp::writePredicate(int i, Lanes lanes) {
  uint32_t values[warpSize];
  for (int lane = 0; lane < warpSize; ++lane) values[lane] = hasLane(lanes, lane);
  writeResult(i, values);
}

void Warp::exit() {
  live &= ~active;
  path.lanes &= ~active;
  for (Path& other : paths) other.gathering = false; // They may have waited for these lanes.
}

void Warp::sleep(const uint32_t& counter, Wake wake) {
  path.counter = &counter;
  path.seen = counter;
  path.wake = wake;
}

bool Warp::canRun() const { return std::ranges::any_of(paths, &Path::canRun); }

bool Warp::timeOut() {
  bool any = false;
  for (Path& sleeper : paths) {
    if (!sleeper.counter || sleeper.wake != Wake::RepeatOrTimeOut) continue;
    sleeper.counter = nullptr;
    failedPoll = {};
    any = true;
  }
  return any;
}

const Instruction& Warp::waitingAt(const Path& waiter) const {
  return block.kernel.code[waiter.pc - (waiter.counter && waiter.wake == Wake::Continue)];
}

const Instruction* Warp::sleeperOn(const uint32_t& counter, uint32_t value) const {
  for (const Path& sleeper : paths)
    if (sleeper.counter == &counter && sleeper.seen == value) return &waitingAt(sleeper);
  return nullptr;
}

std::string Warp::describeWaits() const {
  std::string text;
  for (const Path& waiter : paths)
    text += format("\n    warp %d, lanes %#010x, line %d: %s", index, waiter.lanes,
                   waitingAt(waiter).line, waitingAt(waiter).text.c_str());
  return text;
}

void Warp::failWaiting(Rule rule, const std::string& what) {
  instruction = &waitingAt(paths.front());
  fail(rule, firstLane(paths.front().lanes), what);
}

void Warp::enqueue(const Path& added) {
  if (!added.lanes) return;
  for (Path& other : paths) {
    if (other.pc != added.pc || other.counter || added.counter) continue;
    other.lanes |= added.lanes;
    other.gathering = false;
    return;
  }
  paths.insert(std::ranges::upper_bound(paths, added.pc, {}, &Path::pc), added);
}

bool Warp::meetAcrossPaths(Lanes needed) {
  const auto meets = [&](const Path& other) {
    return other.gathering && (other.lanes & needed) && waitingAt(other).meetsAnywhere;
  };
  Lanes present = active;
  for (const Path& other : paths)
    if (meets(other)) present |= other.lanes;
  if (needed & ~present) return false;
  clock.synchronise(present);
  for (Path& other : paths)
    if (meets(other)) jump(std::exchange(other.lanes, 0), other.pc + 1);
  std::erase_if(paths, [](const Path& other) { return !other.lanes; });
  return true;
}

/// Returns false if the instruction must wait for more lanes.
bool Warp::gather() {
  Lanes needed = live;
  if (instruction->gather == Gather::Named) {
    requireDefined(instruction->sources.back(), active, "the member mask");
    const uint32_t* masks = registers.lanesOf<uint32_t>(instruction->sources.back());
    Lanes named = 0;
    for (const int lane : EachLane{active}) {
      if (!hasLane(masks[lane], lane))
        fail(Rule::Divergence, lane, format("the member mask %#x omits this lane", masks[lane]));
      named |= masks[lane];
    }
    needed &= named;
  }
  if (needed & ~path.lanes) return instruction->meetsAnywhere && meetAcrossPaths(needed);
  if (instruction->gather == Gather::All) needed = allLanes;
  if (needed & ~active)
    fail(Rule::Divergence, firstLane(active),
         format("lanes %#x must take part but have exited or are masked off", needed & ~active));
  // Lanes that have met use shared memory in program order.
  clock.synchronise(active);
  return true;
}

void Warp::step() {
  instruction = &block.kernel.code[path.pc];
  active = path.lanes;
  if (instruction->guard) {
    requireDefined(*instruction->guard, active, "the guard predicate");
    active &= lanesOf(*instruction->guard);
  }
  if (active) {
    if (instruction->gather != Gather::None && !gather()) {
      path.gathering = true;
      return;
    }
    runChecked();
    if (path.counter && path.wake != Wake::Continue) return;
  }
  ++block.executed[path.pc++];

  if (jumps.empty()) return;
  for (const Path& taken : jumps) {
    if (taken.lanes == path.lanes) {
      path.pc = taken.pc;
    } else {
      path.lanes &= ~taken.lanes;
      enqueue(taken);
    }
  }
  jumps.clear();
}

uint64_t Warp::run(uint64_t budget) {
  uint64_t steps = 0;
  for (yielded = false; steps < budget && !yielded;) {
    const auto next = std::ranges::find_if(paths, &Path::canRun);
    if (next == paths.end()) break;
    path = {next->pc, next->lanes};
    paths.erase(next);
    do step();
    while (++steps < budget && paths.empty() && path.lanes && !path.counter && !path.gathering &&
           !yielded);
    enqueue(path);
  }
  return steps;
}

} // namespace gpusim
