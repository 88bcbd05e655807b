#pragma once

#include "machine/Clock.h"
#include "machine/GlobalMemory.h"

#include <string>
#include <vector>

namespace gpusim {

class Warp;

/// One access to shared memory, kept until a later one makes it irrelevant.
struct Access {
  enum Kind : uint8_t {
    Read,
    AtomicRead,
    BulkRead,   ///< The source of a bulk store.
    MatrixRead, ///< An operand of wgmma.
    Write,
    AtomicWrite,
    CopyWrite, ///< cp.async
    BulkWrite, ///< The destination of a bulk load.
    Mbarrier,  ///< The bytes hold a live mbarrier.
  };
  /// The epoch of a copy that has not landed.
  static constexpr uint32_t pending = ~uint32_t{0};

  uint32_t epoch;
  Lanes lanes; ///< Added to `agent`; 1 for an asynchronous engine.
  uint32_t line : 24;
  Kind kind : 8;
  uint16_t agent;
  uint16_t bytes = 0; ///< Which of the chunk's 16.
};

/// A block's shared memory and its race detector. Two accesses race if they overlap, one writes,
/// and no chain of barriers and waits orders them, whichever order they happened to run in.
class SharedMemory {
public:
  static constexpr uint32_t chunkBytes = 16;

  /// Makes `size` uninitialised bytes with no history, for a block of `threads`.
  void reset(uint32_t size, int threads);

  /// Checks bounds and alignment.
  Bytes locate(const Warp& warp, int lane, uint64_t address, uint32_t size, uint32_t alignment);
  Bytes at(uint32_t address) { return {data.data() + address, defined.data() + address}; }

  /// Checks `access`, which `lanes` of `warp` issue inside one chunk, and records it. The lanes
  /// must share a view of the clock. Unordered writes of the value that is there do not race.
  void touch(const Warp& warp, Lanes lanes, Access access, uint32_t address, uint32_t size,
             bool sameValue = false);
  /// Gives the pending copy at `address` its place in the order of events.
  void land(uint32_t address, uint32_t epoch);
  void forgetMbarrier(uint32_t address);

  /// Adds an asynchronous engine, with the name that reports give it.
  int addAgent(std::string name);
  /// Notes that some thread has waited for `agent` up to `epoch`.
  void markAwaited(int agent, uint32_t epoch);

private:
  struct Engine {
    std::string name;
    uint32_t awaited = 0;
  };

  Lanes unorderedLanes(const Warp& warp, Lanes lanes, const Clock& clock,
                       const Access& earlier) const;
  void checkProxy(const Warp& warp, Lanes lanes, const Clock& clock, const Access& earlier,
                  const Access& access, uint32_t address) const;
  [[noreturn]] void reportUnordered(const Warp& warp, Lanes lanes, const Access& earlier,
                                    Lanes unordered, const Access& access, uint32_t address) const;
  std::string describe(const Access& access, Lanes lanes) const;

  int threads = 0;
  std::vector<uint8_t> data, defined;
  std::vector<std::vector<Access>> history; ///< For each chunk.
  std::vector<Engine> engines;
};

/// TMA and wgmma permute 16-byte chunks alike. A `width` of 16 means no swizzle.
constexpr uint32_t swizzle(uint32_t address, uint32_t width) {
  return address ^ (((address >> 7) & (width / 16 - 1)) << 4);
}

} // namespace gpusim
