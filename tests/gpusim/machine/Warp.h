#pragma once

#include "machine/Registers.h"
#include "machine/SharedMemory.h"
#include "support/Fault.h"

namespace gpusim {

class Block;
struct Warpgroup;

/// Up to 16 bytes on their way between global and shared memory.
struct CopyPiece {
  Bytes global;
  uint32_t shared = 0;
  uint8_t size = 0;
  uint8_t inBounds = 0; ///< A load fills the rest; a store leaves it out.
};

/// Up to 32 threads that run an instruction together where they can. Lanes that branch apart form
/// paths; the path that is earliest in the code runs first, and paths merge when they meet.
class Warp {
public:
  Warp(Block& block, int index, RegisterFile& registers);

  bool finished() const { return paths.empty(); }
  bool canRun() const;
  /// Runs until every path waits, or for about `budget` instructions. Returns how many ran.
  uint64_t run(uint64_t budget);
  /// Lets lanes that sleep in an mbarrier wait see it fail. Returns whether there were any.
  bool timeOut();
  /// The instruction at which lanes still wait for `counter` to move on from `value`, if any do.
  const Instruction* sleeperOn(const uint32_t& counter, uint32_t value) const;
  std::string describeWaits() const;
  /// Reports a fault at the instruction where this warp waits.
  [[noreturn]] void failWaiting(Rule rule, const std::string& what);

  // Operands of the running instruction.
  template <class T = uint32_t> const T* source(int i) const {
    return registers.lanesOf<T>(instruction->sources[i]);
  }
  uint64_t value(int i, int lane) const { return registers.get(instruction->sources[i], lane); }
  Lanes predicate(int i) const { return lanesOf(instruction->sources[i]); }
  /// A source that must be the same in every active lane.
  uint64_t uniform(int i) const;
  void setResult(int i, int lane, uint64_t bits) {
    registers.set(instruction->results[i], lane, bits);
  }
  /// These write the active lanes only.
  void writeResult(int i, const uint32_t* values);
  void writeResult(int i, const uint64_t* values);
  void writePredicate(int i, Lanes lanes);
  void markUndefined(int result, int lane, uint32_t bytes, uint32_t origin);
  void requireDefined(Operand operand, Lanes lanes, const char* use) const;

  // Control flow.
  void jump(Lanes lanes, int target) { jumps.push_back({target, lanes}); }
  void exit();
  enum class Wake : uint8_t { Continue, Repeat, RepeatOrTimeOut };
  /// Suspends the running path until `counter` changes.
  void sleep(const uint32_t& counter, Wake wake);
  /// Gives other warps a turn after this instruction.
  void yield() { yielded = true; }

  /// An access by `lanes` that happens now.
  Access access(Access::Kind kind, Lanes lanes) const {
    return {clock.epoch(), lanes, static_cast<uint32_t>(instruction->line), kind,
            static_cast<uint16_t>(firstThread)};
  }
  Warpgroup& warpgroup() const;
  [[noreturn]] void fail(Rule rule, int lane, const std::string& what) const;
  [[noreturn]] void failInFlight(const char* action, uint32_t ordinal) const;

  Block& block;
  const int index;
  const int firstThread;
  RegisterFile& registers;
  WarpClock clock;
  Lanes live;
  const Instruction* instruction = nullptr;
  Lanes active = 0;

  struct {
    uint32_t fences = 0, fencesAtWait = 0, issued = 0, awaited = 0;
    std::vector<uint32_t> issuedAtCommit;
  } wgmma;

  struct AsyncCopy {
    CopyPiece piece;
    int lane;
    uint32_t group;
    uint32_t epoch;
  };
  std::vector<AsyncCopy> copies;
  std::array<uint32_t, warpSize> copyGroups{}, bulkGroups{};
  std::array<int, warpSize> bulkAgents{};

  /// The last mbarrier wait that failed. Failing the same way again puts the lanes to sleep.
  struct Poll {
    const Instruction* instruction = nullptr;
    const void* barrier = nullptr;
    uint32_t phase = 0;
    bool operator==(const Poll&) const = default;
  } failedPoll;

  int registerLimit;
  size_t registerChanges = 0;

private:
  struct Path {
    int pc;
    Lanes lanes;
    bool gathering = false; ///< Waits for other lanes of the warp.
    Wake wake = Wake::Continue;
    uint32_t seen = 0;
    const uint32_t* counter = nullptr;

    bool canRun() const { return !gathering && (!counter || *counter != seen); }
  };
  struct Taint {
    uint32_t slot;
    int lane;
    uint32_t bytes, origin;
  };

  Lanes lanesOf(Operand predicate) const;
  void enqueue(const Path& path);
  void step();
  bool gather();
  bool meetAcrossPaths(Lanes needed);
  const Instruction& waitingAt(const Path& path) const;

  // In Registers.cpp.
  void runChecked();
  void runHandler();
  void runRename();
  void runWithTrialValues();

  std::vector<Path> paths; ///< All but the running one, by pc.
  Path path{};
  std::vector<Path> jumps;
  std::vector<Taint> taints;
  bool yielded = false;
};

} // namespace gpusim
