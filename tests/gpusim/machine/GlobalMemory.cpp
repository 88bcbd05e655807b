#include "machine/GlobalMemory.h"

#include "support/Fault.h"

#include <cinttypes>
#include <new>

#include <sys/mman.h>
#include <unistd.h>

namespace gpusim {

Allocation::Allocation(uint64_t address, uint64_t size, int device, const void* owner)
    : address(address), size(size), device(device), owner(owner) {
  void* pages = mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  mapping = static_cast<uint8_t*>(pages);
  bytes = {mapping, device < 0 ? nullptr : mapping + size};
  if (device < 0) this->address = reinterpret_cast<uint64_t>(mapping);
}

Allocation::~Allocation() { munmap(mapping, 2 * size); }

void Allocation::markDefined(uint64_t start, uint64_t length) {
  if (length == size) bytes.defined = nullptr;
  at(start).markDefined(length);
}

void Allocation::zero(uint64_t start, uint64_t length) {
  const uint64_t page = getpagesize(), begin = start - address, end = begin + length;
  const uint64_t innerBegin = (begin + page - 1) / page * page, innerEnd = end / page * page;
  if (innerBegin < innerEnd &&
      madvise(mapping + innerBegin, innerEnd - innerBegin, MADV_DONTNEED) == 0) {
    std::memset(mapping + begin, 0, innerBegin - begin);
    std::memset(mapping + innerEnd, 0, end - innerEnd);
  } else {
    std::memset(mapping + begin, 0, length);
  }
}

Allocation& GlobalMemory::allocate(uint64_t size, int device, const void* owner) {
  constexpr uint64_t gap = uint64_t{16} << 20;
  constexpr uint64_t promisedAlignment = 256; // Give no more than the driver documents.
  const uint64_t address = nextAddress + promisedAlignment;
  nextAddress += (size / gap + 2) * gap;
  if (nextAddress > lastAddress) throw std::bad_alloc();
  allocations.try_emplace(address, address, size, device, owner);
  auto node = allocations.extract(address);
  node.key() = node.mapped().address;
  return allocations.insert(std::move(node)).position->second;
}

void GlobalMemory::freeAllOf(const void* owner) {
  std::erase_if(allocations, [&](const auto& entry) { return entry.second.owner == owner; });
}

Allocation* GlobalMemory::find(uint64_t address, uint64_t length) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& candidate = std::prev(after)->second;
  return candidate.holds(address, length) ? &candidate : nullptr;
}

std::string GlobalMemory::describe(uint64_t address) const {
  const Allocation* nearest = nullptr;
  uint64_t best = uint64_t{1} << 40;
  for (const auto& [start, allocation] : allocations) {
    const uint64_t end = start + allocation.size;
    const uint64_t distance = address < start ? start - address : address - std::min(address, end);
    if (distance < best) {
      best = distance;
      nearest = &allocation;
    }
  }
  if (!nearest) return "near no allocation";
  return format("offset %" PRId64 " of the %" PRIu64 "-byte allocation at %#" PRIx64
                " on device %d",
                static_cast<int64_t>(address - nearest->address), nearest->size, nearest->address,
                nearest->device);
}

uint64_t GlobalMemory::bytesInUse(int device) const {
  uint64_t total = 0;
  for (const auto& [start, allocation] : allocations)
    if (allocation.device == device) total += allocation.size;
  return total;
}

bool GlobalMemory::isDeviceAddress(uint64_t address) {
  return address >= firstAddress && address < lastAddress;
}

} // namespace gpusim
