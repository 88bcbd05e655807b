#include "machine/Launch.h"

#include "machine/Block.h"

#include <algorithm>
#include <thread>

namespace gpusim {
namespace {

std::vector<uint64_t> chosenBlocks(const Launch& launch) {
  std::vector<uint64_t> chosen;
  for (const int64_t index : launch.options.blocks) {
    const uint64_t block = index < 0 ? launch.blocks() + index : index;
    if (block < launch.blocks() && std::ranges::count(chosen, block) == 0) chosen.push_back(block);
  }
  return chosen;
}

void addCounters(Counters& total, const Block& block) {
  ++total.blocks;
  total.bankConflicts += block.counters.bankConflicts;
  total.globalBytesRead += block.counters.globalBytesRead;
  total.globalBytesWritten += block.counters.globalBytesWritten;
  for (size_t pc = 0; pc < block.executed.size(); ++pc) {
    if (!block.executed[pc]) continue;
    total.instructions += block.executed[pc];
    total.opcodes[block.kernel.code[pc].opcode] += block.executed[pc];
  }
}

} // namespace

int Kernel::entryRegisters() const {
  constexpr int granule = 8, most = 255;
  if (bounds.maxRegisters) return std::min<int>(bounds.maxRegisters, most);
  if (!bounds.maxThreads || !bounds.minBlocksPerSm) return 0;
  const int warps = (bounds.maxThreads + warpSize - 1) / warpSize * bounds.minBlocksPerSm;
  return std::min(registersPerSm / (warps * warpSize) / granule * granule, most);
}

Counters execute(const Launch& launch, uint64_t seed) {
  const bool all = launch.options.blocks.empty();
  const std::vector<uint64_t> chosen = chosenBlocks(launch);
  const uint64_t count = all ? launch.blocks() : chosen.size();

  std::atomic<uint64_t> next = 0;
  std::atomic<bool> cancelled = false;
  std::mutex mutex;
  std::exception_ptr failure;
  Counters total;
  const auto work = [&] {
    BlockStorage storage;
    try {
      for (uint64_t i = next++; i < count && !cancelled; i = next++) {
        Block block(launch, all ? i : chosen[i], seed, storage);
        block.run(cancelled);
        const std::lock_guard lock(mutex);
        if (block.counting) addCounters(total, block);
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!cancelled.exchange(true)) failure = std::current_exception();
    }
  };

  // At least a thread for each SM, so that the blocks of a persistent grid can wait for each other.
  // None outlives the launch, which keeps fork safe.
  const unsigned width =
      std::max<unsigned>(launch.options.sms, std::thread::hardware_concurrency());
  std::vector<std::thread> workers;
  while (workers.size() + 1 < std::min<uint64_t>(count, width)) workers.emplace_back(work);
  work();
  for (std::thread& worker : workers) worker.join();
  if (failure) std::rethrow_exception(failure);
  return total;
}

} // namespace gpusim
