// cp.async.bulk and cp.reduce.async.bulk, with and without a tensor map (TMA).
// Loads land when the scheduler says; stores read their source at the wait that covers them.

#include "isa/Copy.h"
#include "isa/Mbarrier.h"
#include "isa/Reduction.h"
#include "machine/TensorMap.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

namespace gpusim {
namespace {

constexpr uint32_t chunk = SharedMemory::chunkBytes;

struct Region {
  std::vector<CopyPiece> pieces;
  Type type;
  uint64_t fill = 0;
};

/// Says which bytes a copy moves. Sources 0 and 1 are the shared and the global operand, and the
/// size or the coordinates follow.
struct Geometry {
  Address shared, global;
  Type type;
  uint8_t rank; ///< 0 without a tensor map.
  bool isLoad;

  Region regionOf(Warp& warp, int lane) const {
    return rank ? tensorRegion(warp, lane) : linearRegion(warp, lane);
  }

  Region linearRegion(Warp& warp, int lane) const {
    Block& block = warp.block;
    const uint32_t size = warp.source(2)[lane];
    if (size % chunk)
      warp.fail(Rule::Misaligned, lane, format("%u bytes are no multiple of 16", size));
    const auto start = static_cast<uint32_t>(
        block.locate(warp, lane, Space::Shared, shared.of(warp, lane), size, chunk).address);
    const Bytes bytes =
        block.locate(warp, lane, Space::Global, global.of(warp, lane), size, chunk).bytes;
    Region region{.type = type};
    for (uint32_t at = 0; at < size; at += chunk)
      region.pieces.push_back({bytes + at, start + at, chunk, chunk});
    return region;
  }

  TensorMap readMap(Warp& warp, int lane) const {
    const Location location =
        warp.block.locate(warp, lane, global.space, global.of(warp, lane), 128, 64);
    const auto fail = [&](const std::string& what) { warp.fail(Rule::IllegalOperand, lane, what); };
    if (location.space != Space::Param && location.space != Space::Global)
      fail("a tensor map must be a __grid_constant__ parameter or lie in global memory");
    TensorMap map;
    std::memcpy(&map, location.bytes.data, sizeof(map));
    if (map.tag != TensorMap::validTag)
      fail("these bytes did not come from cuTensorMapEncodeTiled");
    if (map.rank != rank) fail(format("the tensor map has rank %d", map.rank));
    return map;
  }

  Region tensorRegion(Warp& warp, int lane) const {
    const TensorMap map = readMap(warp, lane);
    Region region{.type = *typeNamed(map.typeName)};
    const int64_t element = region.type.bytes, rowBytes = map.box[0] * element;
    if (map.swizzleWidth > chunk && rowBytes != map.swizzleWidth)
      warp.fail(Rule::Unsupported, lane, "a box narrower than its swizzle is not simulated");
    if (map.fillsNan)
      for (int i = 0; i < 8; i += element)
        region.fill |= encodeFloat(region.type.format, NAN) << 8 * i;

    int64_t origin[TensorMap::maxRank] = {}, rows = 1;
    for (int axis = 0; axis < rank; ++axis) {
      origin[axis] = warp.source<int32_t>(2 + axis)[lane];
      if (axis > 0) rows *= map.box[axis];
      if (origin[axis] < 0 && !isLoad)
        warp.fail(Rule::IllegalOperand, lane, "a tensor store starts at a negative coordinate");
    }
    if (origin[0] * element % chunk)
      warp.fail(Rule::Misaligned, lane,
                format("the inner coordinate %" PRId64 " is not on a 16-byte boundary", origin[0]));
    auto next = static_cast<uint32_t>(shared.of(warp, lane));
    warp.block.shared.locate(warp, lane, next, rows * rowBytes, 128);

    region.pieces.reserve(rows * rowBytes / chunk);
    for (int64_t row = 0; row < rows; ++row) {
      uint64_t rowStart = map.address;
      bool inside = true;
      for (int64_t axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
        const uint64_t index = origin[axis] + rest % map.box[axis];
        inside &= index < map.extents[axis];
        rowStart += index * map.strides[axis];
      }
      const int64_t rowEnd = inside ? static_cast<int64_t>(map.extents[0]) * element : 0;
      for (int64_t done = 0; done < rowBytes; done += chunk, next += chunk) {
        const int64_t at = origin[0] * element + done;
        CopyPiece piece{.shared = swizzle(next, map.swizzleWidth), .size = chunk};
        piece.inBounds = at < 0 ? 0 : std::clamp<int64_t>(rowEnd - at, 0, chunk);
        if (piece.inBounds)
          piece.global = warp.block.locateGlobal(warp, lane, rowStart + at, piece.inBounds);
        warp.block.shared.locate(warp, lane, piece.shared, chunk, chunk);
        region.pieces.push_back(piece);
      }
    }
    return region;
  }
};

void startLoad(Warp& warp, int lane, Region region, Mbarrier& barrier) {
  Access access = warp.access(Access::BulkWrite, 1);
  access.agent = barrier.agent;
  access.epoch = Access::pending;
  for (const CopyPiece& piece : region.pieces)
    warp.block.shared.touch(warp, laneBit(lane), access, piece.shared, chunk);
  ++barrier.loadsInFlight;
  auto finish = [&barrier, region = std::move(region), actor = Actor(warp, lane)] {
    // Only a wait that sees the end of the current phase may read these bytes.
    for (const CopyPiece& piece : region.pieces) {
      deliver(actor.block, piece, region.fill);
      actor.block.shared.land(piece.shared, barrier.phase + 1);
    }
    --barrier.loadsInFlight;
    barrier.lastLoad = &actor.instruction;
    barrier.lastLoadThread = actor.thread;
    barrier.lastLoadPhase = barrier.phase + 1;
    addTransactions(actor, barrier, -std::ssize(region.pieces) * chunk);
  };
  warp.block.asyncWork.push_back({&barrier, std::move(finish)});
}

void startStore(Warp& warp, int lane, Region region, BulkStore::Reducer reducer) {
  SharedMemory& shared = warp.block.shared;
  const int thread = warp.firstThread + lane;
  int& agent = warp.bulkAgents[lane];
  if (!agent) agent = shared.addAgent(format("issued by thread %d", thread));
  Access access = warp.access(Access::BulkRead, 1);
  access.agent = agent;
  access.epoch = warp.bulkGroups[lane] + 1;
  std::erase_if(region.pieces, [](const CopyPiece& piece) { return !piece.inBounds; });
  for (const CopyPiece& piece : region.pieces) {
    shared.touch(warp, laneBit(lane), access, piece.shared, piece.inBounds);
    if (shared.at(piece.shared).undefinedMask(piece.inBounds))
      warp.fail(Rule::Uninitialised, lane,
                format("this stores uninitialised bytes from shared address %#x", piece.shared));
  }
  warp.block.bulkStores.push_back({warp.instruction, thread, warp.bulkGroups[lane],
                                   std::move(region.pieces), reducer, region.type});
}

void waitForStores(Warp& warp, uint32_t mayRemain, bool onlyRead) {
  Block& block = warp.block;
  for (const int lane : EachLane{warp.active}) {
    if (!warp.bulkAgents[lane] || warp.bulkGroups[lane] <= mayRemain) continue;
    const uint32_t finishedGroups = warp.bulkGroups[lane] - mayRemain;
    const auto covered = [&](const BulkStore& store) {
      return store.thread == warp.firstThread + lane && store.group < finishedGroups;
    };
    for (BulkStore& store : block.bulkStores) {
      if (!covered(store)) continue;
      if (!std::exchange(store.sourceRead, true))
        for (const CopyPiece& piece : store.pieces)
          std::copy_n(block.shared.at(piece.shared).data, piece.inBounds,
                      std::back_inserter(store.staged));
      if (!onlyRead) writeBack(block, store);
    }
    if (!onlyRead) std::erase_if(block.bulkStores, covered);
    warp.clock.observe(laneBit(lane), warp.bulkAgents[lane], finishedGroups);
    block.shared.markAwaited(warp.bulkAgents[lane], finishedGroups);
  }
}

void decodeTransfer(Decoder& d) {
  const bool tensor = d.take("tensor");
  const int rank = tensor ? 1 + d.expectOneOf({"1d", "2d", "3d", "4d", "5d"}) : 0;
  d.take("tile");
  d.take("L2::cache_hint");
  if (d.take("prefetch")) {
    d.expect("L2");
    d.expect("global");
    d.instruction.run = [](Warp&) {};
    return;
  }
  const Space to = d.takeSpace(), from = d.takeSpace();
  const bool isLoad = to == Space::Shared, reduces = d.take("reduce");
  if (from != (isLoad ? Space::Global : Space::Shared) || (isLoad && reduces))
    d.reject("only copies between global and shared memory are simulated");
  d.expect(isLoad ? "mbarrier::complete_tx::bytes" : "bulk_group");

  const int globalOperand = isLoad ? 1 : 0;
  const Geometry geometry{d.address(1 - globalOperand, Space::Shared),
                          d.address(globalOperand, tensor ? Space::Generic : Space::Global),
                          reduces && !tensor ? d.takeType() : b32, static_cast<uint8_t>(rank),
                          isLoad};
  if (tensor) {
    const std::vector<Expr>& parts = d.operand(globalOperand).items;
    if (parts.size() != 2 || std::ssize(parts[1].items) != rank)
      d.reject("wrong number of coordinates");
    for (const Expr& coordinate : parts[1].items) d.source(coordinate, b32);
  } else {
    d.source(2, b32);
  }

  if (isLoad) {
    const Address barrier = d.address(tensor ? 2 : 3, Space::Shared);
    d.instruction.run = [geometry, barrier](Warp& warp) {
      for (const int lane : EachLane{warp.active})
        startLoad(warp, lane, geometry.regionOf(warp, lane),
                  findMbarrierForCopy(warp, lane, barrier));
    };
  } else {
    d.instruction.run = [geometry, reducer = reduces ? takeReducer(d) : nullptr](Warp& warp) {
      for (const int lane : EachLane{warp.active})
        startStore(warp, lane, geometry.regionOf(warp, lane), reducer);
    };
  }
}

} // namespace

void writeBack(Block& block, const BulkStore& store) {
  const std::lock_guard lock(globalAtomicsMutex());
  const uint8_t* from = store.staged.data();
  for (const CopyPiece& piece : store.pieces) {
    if (!store.reducer) {
      std::memcpy(piece.global.data, from, piece.inBounds);
      piece.global.markDefined(piece.inBounds);
    } else if (piece.global.undefinedMask(piece.inBounds)) {
      block.fail(Rule::Uninitialised, store.thread, *store.instruction,
                 "a reduction updates uninitialised memory");
    } else {
      for (int at = 0; at < piece.inBounds; at += store.type.bytes) {
        uint64_t old = 0, operand = 0;
        std::memcpy(&old, piece.global.data + at, store.type.bytes);
        std::memcpy(&operand, from + at, store.type.bytes);
        const uint64_t updated = store.reducer(store.type, old, operand);
        std::memcpy(piece.global.data + at, &updated, store.type.bytes);
      }
    }
    from += piece.inBounds;
    block.counters.globalBytesWritten += piece.inBounds;
  }
}

void decodeBulkCopy(Decoder& d) {
  d.requireSm(90);
  if (d.take("commit_group")) {
    d.instruction.run = [](Warp& warp) {
      for (const int lane : EachLane{warp.active}) ++warp.bulkGroups[lane];
    };
  } else if (d.take("wait_group")) {
    d.instruction.run = [count = d.literal(0), onlyRead = d.take("read")](Warp& warp) {
      waitForStores(warp, count, onlyRead);
    };
  } else {
    decodeTransfer(d);
  }
}

} // namespace gpusim
