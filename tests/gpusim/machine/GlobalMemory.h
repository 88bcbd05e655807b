#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>

namespace gpusim {

/// Simulated bytes, with a flag for each that is 1 once it holds a value.
struct Bytes {
  uint8_t* data = nullptr;
  uint8_t* defined = nullptr; ///< Null when all are defined, for good.

  Bytes operator+(uint64_t offset) const {
    return {data + offset, defined ? defined + offset : nullptr};
  }
  /// Bit i is set if byte i is uninitialised; `size` is at most 32.
  uint32_t undefinedMask(unsigned size) const {
    if (!defined) return 0;
    if (size == 16 && std::memcmp(defined, "\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1", 16) == 0) return 0;
    uint32_t mask = 0;
    for (unsigned i = 0; i < size; ++i) mask |= uint32_t{!defined[i]} << i;
    return mask;
  }
  void markDefined(size_t size) const {
    if (defined) std::memset(defined, 1, size);
  }
  /// Copies values and flags.
  void copyFrom(Bytes source, size_t size) const {
    std::memmove(data, source.data, size);
    if (defined && source.defined)
      std::memmove(defined, source.defined, size);
    else
      markDefined(size);
  }
};

class Allocation {
public:
  /// A device of -1 means page-locked host memory, which the host and every device can reach.
  Allocation(uint64_t address, uint64_t size, int device, const void* owner);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  bool holds(uint64_t start, uint64_t length) const {
    return start - address <= size && length <= size - (start - address);
  }
  Bytes at(uint64_t start) const { return bytes + (start - address); }
  /// Notes a write by the host. One that covers everything ends the tracking of flags.
  void markDefined(uint64_t start, uint64_t length);
  /// Writes zeros without touching the pages, so that huge buffers stay cheap.
  void zero(uint64_t start, uint64_t length);

  uint64_t address;
  const uint64_t size;
  const int device;
  const void* const owner;

private:
  uint8_t* mapping;
  Bytes bytes;
};

/// Device addresses are not host addresses, lie far apart and are never reused, so a host
/// dereference crashes, and an overrun or a use after free lands in no other buffer.
class GlobalMemory {
public:
  Allocation& allocate(uint64_t size, int device, const void* owner);
  void free(uint64_t address) { allocations.erase(address); }
  void freeAllOf(const void* owner);
  /// The allocation that holds the whole range, or null.
  Allocation* find(uint64_t address, uint64_t length);
  /// Says where a stray address lies relative to the nearest allocation.
  std::string describe(uint64_t address) const;
  uint64_t bytesInUse(int device) const;
  static bool isDeviceAddress(uint64_t address);

private:
  static constexpr uint64_t firstAddress = 0x2000'0000'0000, lastAddress = 0x5000'0000'0000;
  std::map<uint64_t, Allocation> allocations;
  uint64_t nextAddress = firstAddress;
};

} // namespace gpusim
