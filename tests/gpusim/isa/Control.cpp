// Branches, and the instructions that exchange values within a warp.

#include "isa/Reduction.h"

#include <thread>

namespace gpusim {
namespace {

void takeBranch(Warp& warp) { warp.jump(warp.active, warp.instruction->targets[0]); }

void decodeIndexedBranch(Decoder& d) {
  d.expect("idx");
  d.take("uni");
  d.source(0, b32);
  d.branchTable(d.operand(1).name);
  d.instruction.run = [](Warp& warp) {
    const std::vector<int>& targets = warp.instruction->targets;
    for (const int lane : EachLane{warp.active}) {
      if (warp.value(0, lane) >= targets.size())
        warp.fail(Rule::IllegalOperand, lane, "the index is beyond the branch table");
      warp.jump(laneBit(lane), targets[warp.value(0, lane)]);
    }
  };
}

/// The lanes that take part with `lane`.
Lanes membersOf(const Warp& warp, int lane) {
  return warp.registers.get(warp.instruction->sources.back(), lane) & warp.active;
}

/// Decodes `op.sync results, sources..., membermask`.
void decodeCollective(Decoder& d, std::initializer_list<Type> results,
                      std::initializer_list<Type> sources) {
  d.expect("sync");
  const std::vector<Expr> destinations = d.elements(0);
  if (destinations.size() > results.size()) d.reject("too many results");
  for (size_t i = 0; i < destinations.size(); ++i) d.result(destinations[i], results.begin()[i]);
  int operand = 1;
  for (const Type type : sources) d.source(operand++, type);
  d.memberMask(operand);
  d.instruction.effect = Effect::Pure;
}

void decodeShuffle(Decoder& d) {
  enum Mode { Up, Down, Butterfly, Index };
  const int mode = d.expectOneOf({"up", "down", "bfly", "idx"});
  d.expect("b32");
  decodeCollective(d, {b32, pred}, {b32, b32, b32});
  d.instruction.run = [mode](Warp& warp) {
    uint32_t values[warpSize];
    Lanes inRange = 0;
    for (const int lane : EachLane{warp.active}) {
      const int b = warp.source(1)[lane] & 31, c = static_cast<int>(warp.source(2)[lane]);
      const int segment = (c >> 8) & 31, first = lane & segment,
                limit = first | (c & 31 & ~segment);
      int from = mode == Up          ? lane - b
                 : mode == Down      ? lane + b
                 : mode == Butterfly ? lane ^ b
                                     : first | (b & ~segment);
      if (mode == Up ? from >= limit : from <= limit)
        inRange |= laneBit(lane);
      else
        from = lane;
      values[lane] = warp.source(0)[from];
      if (!hasLane(membersOf(warp, lane), from)) warp.markUndefined(0, lane, 0xf, 0);
    }
    warp.writeResult(0, values);
    if (warp.instruction->results.size() > 1) warp.writePredicate(1, inRange);
  };
}

void decodeVote(Decoder& d) {
  enum Mode { All, Any, Uniform, Ballot };
  const int mode = d.expectOneOf({"all", "any", "uni", "ballot"});
  decodeCollective(d, {d.takeType()}, {pred});
  d.instruction.run = [mode](Warp& warp) {
    const Lanes votes = warp.predicate(0);
    uint32_t values[warpSize];
    for (const int lane : EachLane{warp.active}) {
      const Lanes members = membersOf(warp, lane), yes = votes & members;
      values[lane] = mode == Ballot ? yes
                     : mode == Any  ? yes != 0
                                    : yes == members || (mode == Uniform && yes == 0);
    }
    warp.writeResult(0, values);
  };
}

void decodeRedux(Decoder& d) {
  d.requireSm(80);
  const BulkStore::Reducer reducer = takeReducer(d);
  const Type type = d.takeType();
  if (type.isFloat()) d.requireSm(100);
  decodeCollective(d, {type}, {type});
  d.instruction.run = [=](Warp& warp) {
    uint32_t values[warpSize];
    for (const int lane : EachLane{warp.active}) {
      values[lane] = warp.source(0)[lane];
      for (const int other : EachLane{membersOf(warp, lane) & ~laneBit(lane)})
        values[lane] = reducer(type, values[lane], warp.source(0)[other]);
    }
    warp.writeResult(0, values);
  };
}

void decodeMatch(Decoder& d) {
  const bool all = d.expectOneOf({"any", "all"});
  decodeCollective(d, {b32, pred}, {d.takeType()});
  d.instruction.run = [all](Warp& warp) {
    uint32_t values[warpSize] = {};
    for (const int lane : EachLane{warp.active}) {
      const Lanes members = membersOf(warp, lane);
      const Lanes equal =
          members & lanesWhere([&](int i) { return warp.value(0, i) == warp.value(0, lane); });
      values[lane] = all && equal != members ? 0 : equal;
    }
    warp.writeResult(0, values);
    if (warp.instruction->results.size() > 1)
      warp.writePredicate(1, lanesWhere([&](int lane) { return values[lane] != 0; }));
  };
}

void decodeElect(Decoder& d) {
  d.requireSm(90);
  if (d.elements(0).size() != 2) d.reject("expected a lane and a predicate");
  decodeCollective(d, {b32, pred}, {});
  d.instruction.run = [](Warp& warp) {
    for (const int lane : EachLane{warp.active}) {
      const int leader = firstLane(membersOf(warp, lane));
      warp.setResult(0, lane, leader);
      warp.setResult(1, lane, lane == leader);
    }
  };
}

void decodeTranspose(Decoder& d) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "trans", "b16"}) d.expect(modifier);
  d.result(0, b32);
  d.source(1, b32);
  d.instruction.effect = Effect::Pure;
  d.instruction.gather = Gather::All;
  d.instruction.run = [](Warp& warp) {
    alignas(uint32_t) uint16_t transposed[2 * warpSize];
    for (int i = 0; i < 2 * warpSize; ++i)
      transposed[i] = warp.source<uint16_t>(0)[i % 8 * 8 + i / 8];
    warp.writeResult(0, reinterpret_cast<const uint32_t*>(transposed));
  };
}

} // namespace

bool decodeControl(Decoder& d) {
  const std::string& op = d.opcode();
  Handler& run = d.instruction.run;
  if (op == "bra") {
    d.take("uni");
    d.branchTo(d.operand(0).name);
    run = takeBranch;
  } else if (op == "ret" || op == "exit") {
    d.take("uni");
    if (op == "ret" && d.returnToCaller())
      run = takeBranch;
    else
      run = [](Warp& warp) { warp.exit(); };
  } else if (op == "trap" || op == "brkpt") {
    run = [](Warp& warp) { warp.fail(Rule::Trap, firstLane(warp.active), "the kernel traps"); };
  } else if (op == "nanosleep") {
    d.source(0, d.takeType());
    run = [](Warp& warp) {
      warp.yield();
      std::this_thread::yield();
    };
  } else if (op == "griddepcontrol") { // Kernels run one after another here.
    d.expectOneOf({"wait", "launch_dependents"});
    run = [](Warp&) {};
  } else if (op == "activemask") {
    d.result(0, d.takeType());
    run = [](Warp& warp) {
      for (const int lane : EachLane{warp.active}) warp.setResult(0, lane, warp.active);
    };
  } else if (op == "brx")
    decodeIndexedBranch(d);
  else if (op == "shfl")
    decodeShuffle(d);
  else if (op == "vote")
    decodeVote(d);
  else if (op == "redux")
    decodeRedux(d);
  else if (op == "match")
    decodeMatch(d);
  else if (op == "elect")
    decodeElect(d);
  else if (op == "movmatrix")
    decodeTranspose(d);
  else
    return false;
  return true;
}

} // namespace gpusim
