#include "machine/SharedMemory.h"

#include "machine/Block.h"

#include <cinttypes>

namespace gpusim {
namespace {

bool writes(Access::Kind kind) { return kind >= Access::Write; }
bool isAtomic(Access::Kind kind) {
  return kind == Access::AtomicRead || kind == Access::AtomicWrite;
}
bool usesAsyncProxy(Access::Kind kind) {
  return kind == Access::BulkRead || kind == Access::MatrixRead || kind == Access::BulkWrite;
}
bool conflict(Access::Kind a, Access::Kind b) {
  return (writes(a) || writes(b)) && !(isAtomic(a) && isAtomic(b));
}

const char* nameOf(Access::Kind kind) {
  constexpr const char* names[] = {"read",           "atomic read",     "bulk-copy read",
                                   "wgmma read",     "write",           "atomic write",
                                   "cp.async write", "bulk-copy write", "mbarrier.init"};
  return names[kind];
}

/// The lanes of `access` that `epochs` does not cover.
Lanes lanesAfter(const std::vector<uint32_t>& epochs, const Access& access) {
  const uint32_t* known = epochs.data() + access.agent;
  if (std::has_single_bit(access.lanes))
    return known[firstLane(access.lanes)] < access.epoch ? access.lanes : 0;
  return access.lanes & lanesWhere([&](int lane) { return known[lane] < access.epoch; });
}

} // namespace

void SharedMemory::reset(uint32_t size, int blockThreads) {
  threads = blockThreads;
  data.resize(sharedBase + size);
  defined.assign(data.size(), 0);
  history.resize(data.size() / chunkBytes + 1);
  for (std::vector<Access>& accesses : history) accesses.clear();
  engines.clear();
}

Bytes SharedMemory::locate(const Warp& warp, int lane, uint64_t address, uint32_t size,
                           uint32_t alignment) {
  if (address < sharedBase || address > data.size() || size > data.size() - address)
    warp.fail(Rule::OutOfBounds, lane,
              format("%u bytes at shared address %#" PRIx64 "; the block has %#x to %#zx", size,
                     address, sharedBase, data.size()));
  if (address & (alignment - 1))
    warp.fail(Rule::Misaligned, lane,
              format("shared address %#" PRIx64 " is not a multiple of %u", address, alignment));
  return at(address);
}

int SharedMemory::addAgent(std::string name) {
  engines.push_back({std::move(name)});
  return threads + static_cast<int>(engines.size()) - 1;
}

void SharedMemory::markAwaited(int agent, uint32_t epoch) {
  uint32_t& awaited = engines[agent - threads].awaited;
  awaited = std::max(awaited, epoch);
}

Lanes SharedMemory::unorderedLanes(const Warp& warp, Lanes lanes, const Clock& clock,
                                   const Access& earlier) const {
  if (earlier.epoch == Access::pending) return earlier.lanes;
  if (earlier.agent >= threads) return clock.hasSeen(earlier.agent, earlier.epoch) ? 0 : 1;
  const bool programOrder = earlier.agent == warp.firstThread && std::has_single_bit(lanes);
  return lanesAfter(clock.seen, earlier) & ~(programOrder ? lanes : 0);
}

void SharedMemory::touch(const Warp& warp, Lanes lanes, Access access, uint32_t address,
                         uint32_t size, bool sameValue) {
  access.bytes = ((1U << size) - 1) << (address % chunkBytes);
  const Clock& clock = warp.clock.viewOf(firstLane(lanes)).clock;
  std::vector<Access>& accesses = history[address / chunkBytes];
  bool recorded = false;
  for (size_t i = 0; i < accesses.size();) {
    Access& earlier = accesses[i];
    const bool overlaps = earlier.bytes & access.bytes;
    const bool sameSource = earlier.kind == access.kind && earlier.agent == access.agent;
    if (overlaps && conflict(earlier.kind, access.kind)) {
      const Lanes unordered = unorderedLanes(warp, lanes, clock, earlier);
      if (!unordered) {
        if (usesAsyncProxy(access.kind) && !usesAsyncProxy(earlier.kind))
          checkProxy(warp, lanes, clock, earlier, access, address);
        // Whatever is ordered after this write is ordered after what it replaces.
        if (writes(access.kind) && !isAtomic(access.kind)) earlier.bytes &= ~access.bytes;
      } else if (!sameValue || earlier.kind != Access::Write) {
        reportUnordered(warp, lanes, earlier, unordered, access, address);
      }
    } else if (sameSource && !(earlier.bytes & ~access.bytes) && earlier.epoch < access.epoch) {
      earlier.lanes &= ~access.lanes;
    }

    if (!earlier.bytes || !earlier.lanes) {
      earlier = accesses.back();
      accesses.pop_back();
      continue;
    }
    if (!recorded && sameSource && earlier.epoch != Access::pending &&
        earlier.epoch >= access.epoch && earlier.bytes == access.bytes) {
      earlier.lanes |= access.lanes;
      recorded = true;
    }
    ++i;
  }
  if (!recorded) accesses.push_back(access);
}

void SharedMemory::land(uint32_t address, uint32_t epoch) {
  for (Access& access : history[address / chunkBytes])
    if (access.epoch == Access::pending && ((access.bytes >> (address % chunkBytes)) & 1))
      access.epoch = epoch;
}

void SharedMemory::forgetMbarrier(uint32_t address) {
  std::erase_if(history[address / chunkBytes],
                [&](const Access& access) { return (access.bytes >> (address % chunkBytes)) & 1; });
}

void SharedMemory::checkProxy(const Warp& warp, Lanes lanes, const Clock& clock,
                              const Access& earlier, const Access& access, uint32_t address) const {
  const Lanes unfenced = lanesAfter(clock.fenced, earlier);
  if (!unfenced) return;
  const Options& options = warp.block.launch.options;
  if (earlier.kind == Access::CopyWrite && options.allows(Exemption::CpAsyncProxyFence)) return;
  if (!writes(earlier.kind) && options.allows(Exemption::ReadProxyFence)) return;
  warp.fail(Rule::ProxyFence, firstLane(lanes),
            format("no fence.proxy.async lies between %s and this %s of shared address %#x",
                   describe(earlier, unfenced).c_str(), nameOf(access.kind), address));
}

void SharedMemory::reportUnordered(const Warp& warp, Lanes lanes, const Access& earlier,
                                   Lanes unordered, const Access& access, uint32_t address) const {
  const std::string subject = format("this %s of shared address %#x", nameOf(access.kind), address);
  const std::string other = describe(earlier, unordered);
  const int lane = firstLane(lanes);
  if (earlier.kind == Access::Mbarrier)
    warp.fail(Rule::Mbarrier, lane, subject + " needs an mbarrier.inval after " + other);
  if (earlier.epoch == Access::pending ||
      (earlier.agent >= threads && engines[earlier.agent - threads].awaited < earlier.epoch))
    warp.fail(Rule::InFlight, lane, subject + " comes before any wait for " + other);
  warp.fail(Rule::Race, lane, subject + " is not ordered after " + other);
}

std::string SharedMemory::describe(const Access& access, Lanes lanes) const {
  const std::string agent = access.agent < threads
                                ? format("thread %d", access.agent + firstLane(lanes))
                                : engines[access.agent - threads].name;
  return format("the %s at line %u (%s)", nameOf(access.kind), access.line, agent.c_str());
}

} // namespace gpusim
