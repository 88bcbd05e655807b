// cp.async. A copy lands at the wait that covers it, and never earlier.

#include "isa/Copy.h"

#include "isa/Mbarrier.h"

namespace gpusim {
namespace {

void decodeStart(Decoder& d) {
  const bool only16 = d.expectOneOf({"ca", "cg"}), hasPolicy = d.take("L2::cache_hint");
  d.skipHints();
  if (d.takeSpace() != Space::Shared || d.takeSpace() != Space::Global)
    d.reject("cp.async copies from global to shared memory");
  const Address to = d.address(0, Space::Shared), from = d.address(1, Space::Global);
  const auto size = static_cast<uint32_t>(d.literal(2));
  if (size != 16 && (only16 || (size != 4 && size != 8))) d.reject("bad copy size");
  // The fourth operand is the size of the source, or a predicate that makes it zero.
  const Expr& limit = d.operand(d.operandCount() - hasPolicy > 3 ? 3 : 2);
  d.source(limit, limit.kind == Expr::Name ? pred : b32, true);
  d.instruction.run = [=](Warp& warp) {
    Block& block = warp.block;
    const bool isPredicate = warp.instruction->sources[2].bytes == 1;
    const Lanes ignored = isPredicate ? warp.predicate(2) : 0;
    for (const int lane : EachLane{warp.active}) {
      const uint32_t inBounds = isPredicate ? size * !hasLane(ignored, lane) : warp.source(2)[lane];
      if (inBounds > size)
        warp.fail(Rule::IllegalOperand, lane,
                  format("the source size %u exceeds %u", inBounds, size));
      CopyPiece piece{.size = static_cast<uint8_t>(size),
                      .inBounds = static_cast<uint8_t>(inBounds)};
      piece.shared = block.locate(warp, lane, to.space, to.of(warp, lane), size, size).address;
      if (inBounds)
        piece.global =
            block.locate(warp, lane, from.space, from.of(warp, lane), inBounds, size).bytes;
      Access access = warp.access(Access::CopyWrite, laneBit(lane));
      access.epoch = Access::pending;
      block.shared.touch(warp, laneBit(lane), access, piece.shared, size);
      warp.copies.push_back({piece, lane, warp.copyGroups[lane], warp.clock.epoch()});
    }
  };
}

void commit(Warp& warp) {
  for (const int lane : EachLane{warp.active}) ++warp.copyGroups[lane];
}

void waitForGroups(Warp& warp, uint32_t mayRemain) {
  std::erase_if(warp.copies, [&](const Warp::AsyncCopy& copy) {
    if (!hasLane(warp.active, copy.lane) || copy.group + mayRemain >= warp.copyGroups[copy.lane])
      return false;
    deliver(warp.block, copy.piece);
    warp.block.shared.land(copy.piece.shared, warp.clock.epoch());
    return true;
  });
}

void decodeArrival(Decoder& d) {
  d.expect("arrive");
  d.expect("b64");
  const bool counted = d.take("noinc");
  const Address address = d.address(0, d.takeSpace());
  d.instruction.run = [=](Warp& warp) {
    for (const int lane : EachLane{warp.active}) {
      Mbarrier& barrier = findMbarrier(warp, lane, address);
      if (!counted) ++barrier.pending;
      const uint32_t epoch = warp.clock.epoch();
      const auto finish = [&warp, &barrier, lane, epoch, actor = Actor(warp, lane)] {
        std::erase_if(warp.copies, [&](const Warp::AsyncCopy& copy) {
          if (copy.lane != lane || copy.epoch > epoch) return false;
          deliver(warp.block, copy.piece);
          warp.block.shared.land(copy.piece.shared, epoch);
          return true;
        });
        barrier.arrivals.observe(actor.thread, epoch);
        arriveOn(actor, barrier, 1);
      };
      warp.block.asyncWork.push_back({&barrier, finish});
    }
    warp.clock.startEpoch(); // Later copies are not this arrival's.
  };
}

} // namespace

void deliver(Block& block, const CopyPiece& piece, uint64_t fill) {
  const Bytes to = block.shared.at(piece.shared);
  if (piece.inBounds) to.copyFrom(piece.global, piece.inBounds);
  for (int i = piece.inBounds; i < piece.size; ++i) {
    to.data[i] = fill >> (8 * (i % 8));
    to.defined[i] = 1;
  }
  block.counters.globalBytesRead += piece.inBounds;
}

bool decodeCopy(Decoder& d) {
  if (d.opcode() != "cp") return false;
  d.expect("async");
  d.requireSm(80);
  if (d.take("bulk")) {
    decodeBulkCopy(d);
  } else if (d.take("commit_group")) {
    d.instruction.run = commit;
  } else if (d.take("wait_group")) {
    d.instruction.run = [count = d.literal(0)](Warp& warp) { waitForGroups(warp, count); };
  } else if (d.take("wait_all")) {
    d.instruction.run = [](Warp& warp) {
      commit(warp);
      waitForGroups(warp, 0);
    };
  } else if (d.take("mbarrier")) {
    decodeArrival(d);
  } else {
    decodeStart(d);
  }
  return true;
}

} // namespace gpusim
