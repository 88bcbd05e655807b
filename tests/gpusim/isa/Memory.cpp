// Loads, stores, atomics, ldmatrix and stmatrix.

#include "isa/Reduction.h"

#include <algorithm>
#include <thread>

namespace gpusim {
namespace {

constexpr int maxVectorBytes = 32;

/// The memory ordering of an access. Strong accesses do not race with each other.
struct Ordering {
  bool strong = false, acquires = false, releases = false;

  static Ordering take(Decoder& d) {
    d.skipHints();
    const int choice = d.takeOneOf({"acquire", "acq_rel", "release", "relaxed", "volatile"});
    return {choice >= 0, choice == 0 || choice == 1, choice == 1 || choice == 2};
  }
  void before(Warp& warp) const {
    if (releases) warp.clock.release(warp.active, warp.block.flagClock);
  }
  void after(Warp& warp) const {
    if (acquires) warp.clock.acquire(warp.active, warp.block.flagClock);
    if (strong) warp.yield(); // This may be a spin loop.
  }
};

/// Everything that ld, st and atom have in common.
struct Transfer {
  Address address;
  Type type;
  Ordering ordering;
  uint8_t count;

  Transfer(Decoder& d, int addressOperand)
      : address(d.address(addressOperand, d.takeSpace())), type(d.takeType()),
        ordering(Ordering::take(d)), count(1 << (1 + d.takeOneOf({"v2", "v4", "v8"}))) {
    if (size() > maxVectorBytes) d.reject("the vector is too long");
  }
  std::vector<Expr> elements(Decoder& d, int operand) const {
    if (d.elements(operand).size() != count) d.reject("wrong number of vector elements");
    return d.elements(operand);
  }
  uint32_t size() const { return type.bytes * count; }
  Location locate(Warp& warp, int lane) const {
    const Location location =
        warp.block.locate(warp, lane, address.space, address.of(warp, lane), size(), size());
    if (location.space == Space::Shared && size() > SharedMemory::chunkBytes)
      warp.fail(Rule::IllegalOperand, lane, "shared memory moves at most 16 bytes a thread");
    return location;
  }
};

/// The shared addresses that an instruction uses, by lane.
struct SharedAddresses {
  Lanes lanes = 0;
  uint32_t of[warpSize] = {};

  void note(int lane, const Location& location) {
    if (location.space != Space::Shared) return;
    lanes |= laneBit(lane);
    of[lane] = location.address;
  }

  /// Each pass serves 128 bytes' worth of lanes; more words in one bank cost more passes.
  void countConflicts(Block& block, uint32_t size) const {
    constexpr int banks = 32;
    if (!block.counting) return;
    const int lanesPerPass = warpSize * 4 / std::max(size, 4U);
    for (int first = 0; first < warpSize; first += lanesPerPass) {
      int words[banks] = {};
      for (int lane = first; lane < first + lanesPerPass; ++lane) {
        const auto sameWord = [&](int other) { return of[other] / 4 == of[lane] / 4; };
        const Lanes earlier = lanes & (laneBit(lane) - laneBit(first));
        if (hasLane(lanes, lane) && !(lanesWhere(sameWord) & earlier))
          ++words[of[lane] / 4 % banks];
      }
      block.counters.bankConflicts += std::max(*std::ranges::max_element(words) - 1, 0);
    }
  }
};

uint64_t readBits(Bytes bytes, unsigned size) {
  uint64_t bits = 0;
  if (size == 4)
    std::memcpy(&bits, bytes.data, 4); // A constant size makes this one instruction.
  else
    std::memcpy(&bits, bytes.data, size);
  return bits;
}

void loadResult(Warp& warp, int result, int lane, Type type, Bytes from, uint32_t undefined) {
  warp.setResult(result, lane, type.extend(readBits(from, type.bytes)));
  if (undefined)
    warp.markUndefined(result, lane, undefined & ((1U << type.bytes) - 1), warp.instruction->line);
}

void runLoad(Warp& warp, const Transfer& load) {
  std::unique_lock lock(globalAtomicsMutex(), std::defer_lock);
  if (load.ordering.strong) lock.lock();
  SharedAddresses shared;
  for (const int lane : EachLane{warp.active}) {
    const Location location = load.locate(warp, lane);
    shared.note(lane, location);
    if (location.space == Space::Global) warp.block.counters.globalBytesRead += load.size();
    const uint32_t undefined = location.bytes.undefinedMask(load.size());
    for (int i = 0, at = 0; i < load.count; ++i, at += load.type.bytes)
      loadResult(warp, i, lane, load.type, location.bytes + at, undefined >> at);
  }
  const Access::Kind kind = load.ordering.strong ? Access::AtomicRead : Access::Read;
  for (Lanes rest = shared.lanes; rest;) {
    const uint32_t address = shared.of[firstLane(rest)];
    const Lanes readers = rest & warp.clock.viewOf(firstLane(rest)).lanes &
                          lanesWhere([&](int lane) { return shared.of[lane] == address; });
    warp.block.shared.touch(warp, readers, warp.access(kind, readers), address, load.size());
    rest &= ~readers;
  }
  if (shared.lanes) shared.countConflicts(warp.block, load.size());
  load.ordering.after(warp);
  if (!lock) return;
  lock.unlock();
  if (!shared.lanes) std::this_thread::yield(); // The block that is awaited may need this core.
}

void decodeLoad(Decoder& d) {
  const Transfer load(d, 1);
  for (const Expr& element : load.elements(d, 0)) d.result(element, load.type, true);
  d.instruction.run = [load](Warp& warp) { runLoad(warp, load); };
}

/// Room for the bytes that one thread stores.
struct Staging {
  uint8_t data[maxVectorBytes + sizeof(uint64_t)], defined[maxVectorBytes + sizeof(uint64_t)];

  Bytes bytes() { return {data, defined}; }
  /// Appends in order: each call may write past its own bytes.
  void put(int at, const Warp& warp, int source, int lane, int skip = 0) {
    const uint64_t bits = warp.value(source, lane) >> (8 * skip);
    std::memcpy(data + at, &bits, sizeof(bits));
    std::memset(defined + at, 1, sizeof(bits));
    const Operand operand = warp.instruction->sources[source];
    for (const int byte : EachLane{warp.registers.undefinedMask(operand, lane) >> skip})
      defined[at + byte] = 0;
  }
};

void storeShared(Warp& warp, int lane, Access::Kind kind, uint32_t address, Bytes from,
                 uint32_t size) {
  const Bytes to = warp.block.shared.at(address);
  const bool same = std::memcmp(to.data, from.data, size) == 0;
  warp.block.shared.touch(warp, laneBit(lane), warp.access(kind, laneBit(lane)), address, size,
                          same && kind == Access::Write);
  to.copyFrom(from, size);
}

void runStore(Warp& warp, const Transfer& store) {
  std::unique_lock lock(globalAtomicsMutex(), std::defer_lock);
  if (store.ordering.strong) lock.lock();
  SharedAddresses shared;
  const Access::Kind kind = store.ordering.strong ? Access::AtomicWrite : Access::Write;
  for (const int lane : EachLane{warp.active}) {
    const Location location = store.locate(warp, lane);
    Staging staging;
    for (int i = 0; i < store.count; ++i) staging.put(i * store.type.bytes, warp, 1 + i, lane);
    shared.note(lane, location);
    if (location.space == Space::Shared) {
      storeShared(warp, lane, kind, location.address, staging.bytes(), store.size());
      continue;
    }
    if (location.space == Space::Param)
      warp.fail(Rule::IllegalOperand, lane, "kernel parameters are read-only");
    if (location.space == Space::Global) {
      if (const uint32_t undefined = staging.bytes().undefinedMask(store.size()))
        warp.requireDefined(warp.instruction->sources[1 + firstLane(undefined) / store.type.bytes],
                            laneBit(lane), "the value stored to global memory");
      warp.block.counters.globalBytesWritten += store.size();
    }
    location.bytes.copyFrom(staging.bytes(), store.size());
  }
  if (shared.lanes) shared.countConflicts(warp.block, store.size());
  store.ordering.before(warp);
}

void decodeStore(Decoder& d) {
  const Transfer store(d, 0);
  for (const Expr& element : store.elements(d, 1)) d.payload(element, store.type);
  d.instruction.run = [store](Warp& warp) { runStore(warp, store); };
}

/// A null `reducer` means compare-and-swap.
void runAtomic(Warp& warp, const Transfer& atomic, BulkStore::Reducer reducer) {
  const std::lock_guard lock(globalAtomicsMutex());
  const Type type = atomic.type, word{Type::Unsigned, type.bytes};
  for (const int lane : EachLane{warp.active}) {
    const Location location = atomic.locate(warp, lane);
    if (location.space == Space::Shared)
      warp.block.shared.touch(warp, laneBit(lane), warp.access(Access::AtomicWrite, laneBit(lane)),
                              location.address, atomic.size());
    else if (location.space == Space::Global)
      warp.block.counters.globalBytesWritten += atomic.size();
    else
      warp.fail(Rule::IllegalOperand, lane, "atomics work on global and shared memory only");
    if (location.bytes.undefinedMask(atomic.size()))
      warp.fail(Rule::Uninitialised, lane, "an atomic operation updates uninitialised memory");
    for (int i = 0; i < atomic.count; ++i) {
      const Bytes target = location.bytes + i * type.bytes;
      const uint64_t old = readBits(target, type.bytes);
      const uint64_t operand = word.extend(warp.value(1 + i, lane));
      const uint64_t updated = reducer          ? reducer(type, old, operand)
                               : old == operand ? warp.value(2, lane)
                                                : old;
      std::memcpy(target.data, &updated, type.bytes);
      if (!warp.instruction->results.empty()) warp.setResult(i, lane, old);
    }
  }
  atomic.ordering.before(warp);
  atomic.ordering.after(warp);
}

void decodeAtomic(Decoder& d) {
  const int addressOperand = d.opcode() == "atom" ? 1 : 0;
  Transfer atomic(d, addressOperand);
  atomic.ordering.strong = true;
  if (atomic.count > 1) d.requireSm(90);
  const BulkStore::Reducer reducer = d.take("cas") ? nullptr : takeReducer(d);
  if (addressOperand == 1)
    for (const Expr& element : atomic.elements(d, 0)) d.result(element, atomic.type);
  for (const Expr& element : atomic.elements(d, addressOperand + 1)) d.source(element, atomic.type);
  if (!reducer) d.source(addressOperand + 2, atomic.type);
  d.instruction.run = [atomic, reducer](Warp& warp) { runAtomic(warp, atomic, reducer); };
}

/// ldmatrix and stmatrix: lane 8m + r gives the address of row r of matrix m.
struct MatrixTransfer {
  static constexpr int rows = 8, rowBytes = 16;
  Address address;
  int count;
  bool transposed;

  SharedAddresses locateRows(Warp& warp) const {
    SharedAddresses shared;
    warp.requireDefined(warp.instruction->sources[0], allLanes >> (warpSize - rows * count),
                        "an address");
    for (int lane = 0; lane < rows * count; ++lane) {
      const Location location =
          warp.block.locate(warp, lane, address.space, address.of(warp, lane), rowBytes, rowBytes);
      if (location.space != Space::Shared)
        warp.fail(Rule::IllegalOperand, lane, "the address is not in shared memory");
      shared.note(lane, location);
    }
    shared.countConflicts(warp.block, rowBytes);
    return shared;
  }

  /// The row and byte of the low (0) or high (1) half of a lane's register.
  std::pair<int, int> place(int lane, int half) const {
    const int g = lane / 4, column = 2 * (lane % 4) + half;
    return transposed ? std::pair(column, 2 * g) : std::pair(g, 2 * column);
  }

  void load(Warp& warp) const {
    const SharedAddresses shared = locateRows(warp);
    for (int m = 0; m < count; ++m) {
      alignas(uint32_t) uint16_t matrix[rows][rows];
      uint32_t undefined[rows], anyUndefined = 0;
      for (int row = 0; row < rows; ++row) {
        const int lane = rows * m + row;
        const Bytes bytes = warp.block.shared.at(shared.of[lane]);
        warp.block.shared.touch(warp, laneBit(lane), warp.access(Access::Read, 1), shared.of[lane],
                                rowBytes);
        std::memcpy(matrix[row], bytes.data, rowBytes);
        anyUndefined |= undefined[row] = bytes.undefinedMask(rowBytes);
      }
      alignas(uint32_t) uint16_t halves[2 * warpSize];
      if (transposed)
        for (int i = 0; i < 2 * warpSize; ++i) halves[i] = matrix[i % rows][i / rows];
      warp.writeResult(m, reinterpret_cast<const uint32_t*>(transposed ? halves : matrix[0]));
      for (int lane = 0; anyUndefined && lane < warpSize; ++lane) {
        uint32_t bytes = 0;
        for (int half = 0; half < 2; ++half) {
          const auto [row, byte] = place(lane, half);
          bytes |= ((undefined[row] >> byte) & 3) << (2 * half);
        }
        warp.markUndefined(m, lane, bytes, warp.instruction->line);
      }
    }
    warp.clock.synchronise(allLanes);
  }

  void store(Warp& warp) const {
    const SharedAddresses shared = locateRows(warp);
    for (int m = 0; m < count; ++m) {
      Staging matrix[rows];
      for (int lane = 0; lane < warpSize; ++lane) {
        for (int half = 0; half < 2; ++half) {
          const auto [row, byte] = place(lane, half);
          matrix[row].put(byte, warp, 1 + m, lane, 2 * half);
        }
      }
      for (int row = 0, lane = rows * m; row < rows; ++row, ++lane)
        storeShared(warp, lane, Access::Write, shared.of[lane], matrix[row].bytes(), rowBytes);
    }
    warp.clock.synchronise(allLanes);
  }
};

void decodeMatrixTransfer(Decoder& d) {
  const bool load = d.opcode() == "ldmatrix";
  d.requireSm(load ? 75 : 90);
  for (const char* modifier : {"sync", "aligned", "m8n8", "b16"}) d.expect(modifier);
  const MatrixTransfer transfer{d.address(load ? 1 : 0, d.takeSpace()),
                                1 << d.expectOneOf({"x1", "x2", "x4"}), d.take("trans")};
  d.instruction.sources[0].payload = true; // Only some lanes' addresses count.
  const std::vector<Expr> fragments = d.elements(load ? 0 : 1);
  if (std::ssize(fragments) != transfer.count) d.reject("wrong number of registers");
  for (const Expr& fragment : fragments) load ? d.result(fragment, b32) : d.payload(fragment, b32);
  d.instruction.gather = Gather::All;
  if (load)
    d.instruction.run = [transfer](Warp& warp) { transfer.load(warp); };
  else
    d.instruction.run = [transfer](Warp& warp) { transfer.store(warp); };
}

void decodePrefetch(Decoder& d) {
  d.takeSpace();
  d.skipHints();
  d.takeOneOf({"L1", "L2", "tensormap"});
  d.instruction.run = [](Warp&) {};
}

void decodeCachePolicy(Decoder& d) {
  d.expect("fractional");
  d.skipHints();
  d.result(0, d.takeType());
  d.instruction.run = [](Warp& warp) {
    for (const int lane : EachLane{warp.active}) warp.setResult(0, lane, 0);
  };
}

} // namespace

bool decodeMemory(Decoder& d) {
  const std::string& op = d.opcode();
  if (op == "ld" || op == "ldu")
    decodeLoad(d);
  else if (op == "st")
    decodeStore(d);
  else if (op == "atom" || op == "red")
    decodeAtomic(d);
  else if (op == "ldmatrix" || op == "stmatrix")
    decodeMatrixTransfer(d);
  else if (op == "prefetch" || op == "prefetchu")
    decodePrefetch(d);
  else if (op == "createpolicy")
    decodeCachePolicy(d);
  else
    return false;
  return true;
}

} // namespace gpusim
