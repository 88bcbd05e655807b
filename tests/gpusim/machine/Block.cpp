#include "machine/Block.h"

#include <algorithm>
#include <cinttypes>

namespace gpusim {
namespace {

std::array<uint32_t, 3> coordinates(uint64_t linear, const std::array<uint32_t, 3>& size) {
  return {static_cast<uint32_t>(linear % size[0]),
          static_cast<uint32_t>(linear / size[0] % size[1]),
          static_cast<uint32_t>(linear / size[0] / size[1])};
}

} // namespace

std::mutex& globalAtomicsMutex() {
  static std::mutex mutex;
  return mutex;
}

Block::Block(const Launch& launch, uint64_t linearIndex, uint64_t seed, BlockStorage& storage)
    : launch(launch), kernel(launch.kernel), shared(storage.shared),
      counting(!launch.options.countersFile.empty()), executed(kernel.code.size()),
      storage(storage), linearIndex(linearIndex), randomState(seed) {
  randomState = random() + linearIndex;
  const int count = launch.warps();
  shared.reset(kernel.staticShared + launch.dynamicShared, count * warpSize);
  storage.local.resize(size_t{kernel.localBytes} * launch.threads());
  storage.localDefined.assign(storage.local.size(), 0);
  storage.registers.resize(count);
  warps.reserve(count);
  for (int i = 0; i < count; ++i) warps.emplace_back(*this, i, storage.registers[i]);
  for (int i = 0; i * Warpgroup::warps < count; ++i)
    warpgroups.emplace_back().agent = shared.addAgent(format("warpgroup %d", i));
}

ThreadPlace Block::placeOf(int thread) const {
  const auto sms = static_cast<uint32_t>(launch.options.sms);
  return {.thread = coordinates(thread, launch.blockSize),
          .blockSize = launch.blockSize,
          .block = coordinates(linearIndex, launch.gridSize),
          .gridSize = launch.gridSize,
          .linearThread = static_cast<uint32_t>(thread),
          .sm = static_cast<uint32_t>(linearIndex % sms),
          .sms = sms,
          .dynamicShared = launch.dynamicShared};
}

void Block::fail(Rule rule, int thread, const Instruction& instruction,
                 const std::string& what) const {
  const auto [x, y, z] = coordinates(linearIndex, launch.gridSize);
  throw Fault(rule,
              format("in kernel %s, block (%u, %u, %u), thread %d, PTX line %d: %s",
                     kernel.name.c_str(), x, y, z, thread, instruction.line,
                     instruction.text.c_str()),
              what);
}

Bytes Block::locateGlobal(const Warp& warp, int lane, uint64_t address, uint64_t size) {
  if (!lastAllocation || !lastAllocation->holds(address, size)) {
    lastAllocation = launch.memory.find(address, size);
    if (!lastAllocation || (lastAllocation->device >= 0 && lastAllocation->device != launch.device))
      warp.fail(Rule::OutOfBounds, lane,
                format("device %d has no %" PRIu64 " bytes at global address %#" PRIx64 ", %s",
                       launch.device, size, address, launch.memory.describe(address).c_str()));
  }
  return lastAllocation->at(address);
}

Location Block::locate(const Warp& warp, int lane, Space space, uint64_t address, uint32_t size,
                       uint32_t alignment) {
  if (space == Space::Generic) {
    space = Space::Global;
    for (const Space window : {Space::Shared, Space::Local, Space::Param})
      if (address - windowOf(window) < windowBytes) space = window;
    address -= windowOf(space);
  }
  if (space == Space::Shared)
    return {space, address, shared.locate(warp, lane, address, size, alignment)};
  if (address & (alignment - 1))
    warp.fail(Rule::Misaligned, lane,
              format("address %#" PRIx64 " is not a multiple of %u", address, alignment));
  if (space == Space::Global) return {space, address, locateGlobal(warp, lane, address, size)};

  const bool local = space == Space::Local;
  const uint32_t limit = local ? kernel.localBytes : kernel.parameterBytes;
  if (address > limit || size > limit - address)
    warp.fail(Rule::OutOfBounds, lane,
              format("%u bytes at offset %" PRId64 " of %u bytes of %s", size,
                     static_cast<int64_t>(address), limit, local ? "local memory" : "parameters"));
  const Bytes start = local ? Bytes{storage.local.data(), storage.localDefined.data()} +
                                  uint64_t{limit} * (warp.firstThread + lane)
                            : Bytes{const_cast<uint8_t*>(launch.parameters.data())};
  return {space, address, start + address};
}

void Block::tryRelease(NamedBarrier& barrier) {
  const auto surviving = std::ranges::count_if(warps, [](const Warp& warp) { return warp.live; });
  const uint32_t expected = barrier.expected ? barrier.expected : surviving * warpSize;
  if (!barrier.arrived || barrier.arrived < expected) return;
  for (const int index : EachLane{barrier.waitingWarps}) {
    warps[index].clock.acquire(allLanes, barrier.clock);
    if (barrier.deliver) barrier.deliver(warps[index], barrier);
  }
  barrier = {.generation = barrier.generation + 1};
}

/// SplitMix64, which unlike the standard distributions gives the same orders everywhere.
uint64_t Block::random() {
  uint64_t bits = randomState += 0x9e37'79b9'7f4a'7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58'476d'1ce4'e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d0'49bb'1331'11eb;
  return bits ^ (bits >> 31);
}

// Very unequal odds let some warps and warpgroups run as far ahead as the barriers allow.
void Block::drawPriorities() {
  priorities.clear();
  uint64_t groupShift = 0;
  for (const Warp& warp : warps) {
    if (warp.index % Warpgroup::warps == 0) groupShift = random() % 8;
    priorities.push_back(uint64_t{1} << (groupShift + random() % 8));
  }
}

Warp* Block::pickWarp() {
  Warp* picked = nullptr;
  uint64_t total = 0;
  for (Warp& warp : warps) {
    if (!warp.canRun()) continue;
    total += priorities[warp.index];
    if (random() % total < priorities[warp.index]) picked = &warp;
  }
  return picked;
}

void Block::finishSomeWork(bool preferAwaited) {
  const auto isAwaited = [&](const AsyncWork& work) {
    return std::ranges::any_of(warps, [&](const Warp& warp) {
      return warp.sleeperOn(work.barrier->phase, work.barrier->phase) != nullptr;
    });
  };
  std::rotate(asyncWork.begin(), asyncWork.begin() + random() % asyncWork.size(), asyncWork.end());
  auto chosen = preferAwaited ? std::ranges::find_if(asyncWork, isAwaited) : asyncWork.end();
  if (chosen == asyncWork.end()) chosen = asyncWork.begin();
  const AsyncWork work = std::move(*chosen);
  asyncWork.erase(chosen);
  work.finish();
  noteProgress();
}

/// Called when no warp can run. Returns false if nothing can change that.
bool Block::unblock() {
  if (!asyncWork.empty()) {
    finishSomeWork(true);
    return true;
  }
  // A loop round an mbarrier wait may do other work between tries.
  constexpr int patience = 64;
  bool woke = false;
  if (fruitlessTimeouts++ < patience)
    for (Warp& warp : warps) woke |= warp.timeOut();
  return woke;
}

void Block::reportDeadlock(const std::string& what) {
  std::string waits;
  for (const Warp& warp : warps) waits += warp.describeWaits();
  for (const auto& [address, barrier] : mbarriers)
    if (barrier.valid)
      waits += format("\n    mbarrier %#x: phase %u lacks %d of %d arrivals and %d bytes", address,
                      barrier.phase - barrier.firstPhase, barrier.pending, barrier.expected,
                      barrier.transactions);
  for (Warp& warp : warps)
    if (warp.sleeperOn(spareRegisters, spareRegisters))
      warp.failWaiting(Rule::Setmaxnreg,
                       format("the block's pool never has enough registers; threads start with %d",
                              kernel.entryRegisters()) +
                           waits);
  std::ranges::find_if_not(warps, &Warp::finished)->failWaiting(Rule::Deadlock, what + waits);
}

void Block::checkExit() {
  for (const Warp& warp : warps) {
    const Warpgroup& group = warp.warpgroup();
    if (warp.registerChanges < group.registerChanges.size())
      fail(Rule::Setmaxnreg, warp.firstThread,
           *group.registerChanges[warp.registerChanges].instruction,
           "this warp exits without the setmaxnreg that others of its warpgroup executed");
    if (warp.wgmma.awaited < warp.wgmma.issued)
      warp.fail(Rule::InFlight, 0,
                format("the warp exits before the wgmma at line %d is awaited",
                       group.multiplies[warp.wgmma.awaited].line));
  }
  while (!asyncWork.empty()) finishSomeWork(false);
  for (const auto& [address, barrier] : mbarriers)
    if (barrier.lastLoadPhase > barrier.observedPhases)
      fail(Rule::InFlight, barrier.lastLoadThread, *barrier.lastLoad,
           "the block exits, giving up its shared memory, before any wait for this copy");
  for (const BulkStore& store : bulkStores) {
    if (!store.sourceRead)
      fail(Rule::InFlight, store.thread, *store.instruction,
           "the block exits, giving up its shared memory, before any wait for this copy");
    writeBack(*this, store);
  }
}

void Block::run(const std::atomic<bool>& cancelled) {
  // Copies land as late as they can, save for a few; in one block of four, many land early.
  const uint64_t earlyOdds = random() % 4 == 0 ? 2 : 256;
  constexpr uint64_t turnsPerDraw = 64;
  uint64_t steps = 0;
  for (uint64_t turn = 0; !std::ranges::all_of(warps, &Warp::finished); ++turn) {
    if (cancelled) return;
    if (turn % turnsPerDraw == 0) drawPriorities();
    if (!asyncWork.empty() && random() % earlyOdds == 0) finishSomeWork(false);
    if (Warp* warp = pickWarp()) {
      steps += warp->run(uint64_t{4} << (random() % 12));
      if (warp->finished())
        for (NamedBarrier& barrier : barriers) tryRelease(barrier);
      else if (steps > launch.options.maxInstructions)
        reportDeadlock(format("the block still runs after %" PRIu64 " instructions", steps));
    } else if (!unblock()) {
      reportDeadlock("every warp waits and nothing is in flight");
    }
  }
  checkExit();
}

} // namespace gpusim
