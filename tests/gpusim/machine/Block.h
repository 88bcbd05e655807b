#pragma once

#include "machine/Launch.h"
#include "machine/Warp.h"

#include <atomic>
#include <functional>
#include <mutex>

namespace gpusim {

struct NamedBarrier {
  uint32_t generation = 0;
  uint32_t arrived = 0;  ///< In threads.
  uint32_t expected = 0; ///< 0 for every warp that has not exited.
  uint32_t passingWarps = 0, waitingWarps = 0;
  uint32_t voters = 0, votes = 0; ///< For bar.red.
  void (*deliver)(Warp&, const NamedBarrier&) = nullptr;
  Clock clock;
};

struct Mbarrier {
  bool valid = false;
  int agent = 0;
  /// Counts on across re-initialisation, because it is the agent's epoch.
  uint32_t phase = 0;
  uint32_t firstPhase = 0;
  uint32_t observedPhases = 0;
  int expected = 0, pending = 0, transactions = 0;
  int loadsInFlight = 0;
  /// The newest bulk load that has landed, and the phase count that reveals it.
  const Instruction* lastLoad = nullptr;
  int lastLoadThread = 0;
  uint32_t lastLoadPhase = 0;
  int initThread = 0;
  uint32_t initEpoch = 0;
  bool initFenced = false;
  Clock arrivals, released;
};

struct Warpgroup {
  static constexpr int warps = 4;
  struct Multiply {
    int line;
    uint64_t a, b;
    bool operator==(const Multiply&) const = default;
  };
  struct RegisterChange {
    const Instruction* instruction;
    int count;
  };
  int agent = 0;
  uint32_t issues = 0; ///< By all four warps.
  std::vector<Multiply> multiplies;
  std::vector<RegisterChange> registerChanges;
};

/// A bulk copy from shared to global memory.
struct BulkStore {
  using Reducer = uint64_t (*)(Type, uint64_t old, uint64_t operand);
  const Instruction* instruction;
  int thread;
  uint32_t group;
  std::vector<CopyPiece> pieces;
  Reducer reducer;
  Type type;
  bool sourceRead = false;
  std::vector<uint8_t> staged;
};

/// Work that finishes by itself, and signals an mbarrier.
struct AsyncWork {
  const Mbarrier* barrier;
  std::function<void()> finish;
};

/// The large buffers of a block, which a worker thread reuses.
struct BlockStorage {
  std::vector<RegisterFile> registers;
  SharedMemory shared;
  std::vector<uint8_t> local, localDefined;
};

/// An address, resolved.
struct Location {
  Space space;
  uint64_t address;
  Bytes bytes;
};

/// One thread block: its warps, their scheduler, and the state that they share.
class Block {
public:
  Block(const Launch& launch, uint64_t linearIndex, uint64_t seed, BlockStorage& storage);
  void run(const std::atomic<bool>& cancelled);

  ThreadPlace placeOf(int thread) const;
  /// Resolves a generic address, and checks bounds and alignment.
  Location locate(const Warp& warp, int lane, Space space, uint64_t address, uint32_t size,
                  uint32_t alignment);
  Bytes locateGlobal(const Warp& warp, int lane, uint64_t address, uint64_t size);
  [[noreturn]] void fail(Rule rule, int thread, const Instruction& instruction,
                         const std::string& what) const;
  /// Completes a named barrier if everyone whom it expects has arrived.
  void tryRelease(NamedBarrier& barrier);
  /// Tells the deadlock detector that something has moved.
  void noteProgress() { fruitlessTimeouts = 0; }

  const Launch& launch;
  const Kernel& kernel;
  SharedMemory& shared;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::vector<AsyncWork> asyncWork;
  std::vector<BulkStore> bulkStores;
  /// Carries the order that fences and release or acquire operations give, whatever the flag.
  Clock flagClock;
  uint32_t spareRegisters = 0; ///< What setmaxnreg has returned to the pool, per lane.

  const bool counting;
  Counters counters;
  std::vector<uint64_t> executed; ///< For each instruction.

private:
  uint64_t random();
  void drawPriorities();
  Warp* pickWarp();
  void finishSomeWork(bool preferAwaited);
  bool unblock();
  [[noreturn]] void reportDeadlock(const std::string& what);
  void checkExit();

  BlockStorage& storage;
  uint64_t linearIndex;
  uint64_t randomState;
  std::vector<uint64_t> priorities;
  int fruitlessTimeouts = 0;
  const Allocation* lastAllocation = nullptr;
};

/// Held during atomic operations on global memory, which other blocks share.
std::mutex& globalAtomicsMutex();

/// Performs what is left of a bulk store; in isa/BulkCopy.cpp.
void writeBack(Block& block, const BulkStore& store);

} // namespace gpusim
