// mma.sync and wgmma.
//
// A wgmma is computed when it is issued, but it owns its registers and its shared operands until
// it is awaited, and any use of them before that is reported. So it behaves as if it ran anywhere
// in between.

#include "isa/Decoder.h"
#include "isa/TensorCore.h"

#include <algorithm>
#include <bitset>

namespace gpusim {
namespace {

/// Takes the types of A and B, which follow that of the result.
std::array<Type, 2> takeInputTypes(Decoder& d) {
  if (d.takeType().format != Format::F32) d.reject("only f32 accumulators are simulated");
  const Type a = d.takeType(), b = d.takeType();
  if (!a.isFloat() || !b.isFloat() || a.bytes != b.bytes || a.format > Format::TF32 ||
      (a.bytes > 1 && a.format != b.format))
    d.reject("unknown input types");
  return {a, b};
}

void decodeMma(Decoder& d) {
  for (const char* modifier : {"sync", "aligned", "row", "col"}) d.expect(modifier);
  const auto [m, n, k] = d.takeShape();
  const std::array<Type, 2> types = takeInputTypes(d);
  d.expect("f32");
  d.requireSm(types[0].bytes == 1 ? 89 : 80);
  const int depth = k, registersOfB = depth * types[0].bytes / 16;
  if (m != 16 || n != 8 || (depth * types[0].bytes != 16 && depth * types[0].bytes != 32))
    d.reject("unknown shape");
  const int counts[] = {4, 2 * registersOfB, registersOfB, 4};
  for (int i = 0; i < 4; ++i) {
    if (std::ssize(d.elements(i)) != counts[i]) d.reject("wrong number of registers");
    for (const Expr& expr : d.elements(i)) i == 0 ? d.result(expr, f32) : d.source(expr, f32);
  }
  d.instruction.effect = Effect::Pure;
  d.instruction.gather = Gather::All;
  d.instruction.run = [=](Warp& warp) {
    TensorCore core;
    int source = 0;
    for (int r = 0; r < 2 * registersOfB; ++r)
      core.loadFragmentA(types[0], r, warp.source(source++));
    for (int r = 0; r < registersOfB; ++r) core.loadFragmentB(types[1], r, warp.source(source++));
    alignas(32) float sums[4][warpSize];
    float* to[4];
    const float* from[4];
    for (int r = 0; r < 4; ++r) {
      from[r] = warp.source<float>(source++);
      to[r] = sums[r];
    }
    core.multiply(0, depth, from, to);
    for (int r = 0; r < 4; ++r) warp.writeResult(r, reinterpret_cast<const uint32_t*>(sums[r]));
  };
}

/// A matrix in shared memory. `i` is the row of A or the column of B.
struct Descriptor {
  uint32_t start, leading, stride, width;
  int element;
  bool transposed; ///< MN-major: elements with consecutive `i` are adjacent.

  Descriptor(const Warp& warp, uint64_t bits, Type type, bool transposed)
      : start(field(bits, 0)), leading(field(bits, 16)), stride(field(bits, 32)),
        width(std::array{16, 128, 64, 32}[bits >> 62]), element(type.bytes),
        transposed(transposed) {
    if ((bits >> 49) & 7)
      warp.fail(Rule::Unsupported, 0, "a matrix descriptor with a base offset is not simulated");
  }
  static uint32_t field(uint64_t bits, int at) { return ((bits >> at) & 0x3fff) * 16; }

  uint32_t addressOf(uint32_t i, uint32_t k) const {
    uint32_t offset = 0;
    if (!transposed && width > 16)
      offset = i / 8 * stride + i % 8 * width + k * element;
    else if (!transposed)
      offset = i / 8 * stride + i % 8 * 16 + k * element / 16 * leading;
    else if (width > 16)
      offset = (i * element >> std::countr_zero(width)) * leading + (i * element & (width - 1)) +
               k / 8 * stride + k % 8 * width;
    else
      offset = i * element / 16 * stride + k / 8 * leading + k % 8 * 16;
    return swizzle(start + offset, width);
  }
};

/// The rows of A or columns of B that hold an uninitialised element.
using Tainted = std::bitset<TensorCore::maxColumns>;

/// Reads `count` rows or columns from `first` on, one 16-byte chunk at a time.
template <class Put>
Tainted readMatrix(Warp& warp, const Descriptor& matrix, Type type, int first, int count, Put put) {
  SharedMemory& shared = warp.block.shared;
  Access access = warp.access(Access::MatrixRead, 1);
  access.agent = warp.warpgroup().agent;
  access.epoch = warp.wgmma.issued;
  const int perChunk = 16 / type.bytes, depth = 32 / type.bytes;
  Tainted tainted;
  for (int i = 0; i < count; i += matrix.transposed ? perChunk : 1) {
    for (int k = 0; k < depth; k += matrix.transposed ? 1 : perChunk) {
      const uint32_t address = matrix.addressOf(first + i, k);
      const Bytes bytes = shared.locate(warp, 0, address, 16, 16);
      shared.touch(warp, 1, access, address, 16);
      float values[16];
      unpackElements(type, bytes.data, 16, values);
      if (matrix.transposed)
        for (int e = 0; e < 8; ++e) put(i + e, k, values[e]);
      else
        for (int e = 0; e < perChunk; ++e) put(i, k + e, values[e]);
      for (const int byte : EachLane{bytes.undefinedMask(16)})
        tainted.set(i + (matrix.transposed ? byte / type.bytes : 0));
    }
  }
  return tainted;
}

/// Sources are A's descriptor or its four registers, B's descriptor, and scale-d. The accumulators
/// are results only, because scale-d decides whether they are read.
struct Wgmma {
  Type typeA, typeB;
  int columns;
  int sourceB;
  bool negate, transposeA, transposeB;

  bool registerA() const { return sourceB > 1; }

  void joinWarpgroup(Warp& warp) const {
    Warpgroup& group = warp.warpgroup();
    if (warp.block.launch.warps() < (warp.index / Warpgroup::warps + 1) * Warpgroup::warps)
      warp.fail(Rule::Divergence, 0, "wgmma needs all four warps of a warpgroup");
    const Warpgroup::Multiply mine{warp.instruction->line, registerA() ? 0 : warp.uniform(0),
                                   warp.uniform(sourceB)};
    if (warp.wgmma.issued == group.multiplies.size()) group.multiplies.push_back(mine);
    if (const auto& theirs = group.multiplies[warp.wgmma.issued]; theirs != mine)
      warp.fail(Rule::Divergence, 0,
                format("another warp of the warpgroup issued line %d here, or other descriptors",
                       theirs.line));
    ++warp.wgmma.issued;
    ++group.issues;
  }

  void claimRegisters(Warp& warp, bool keeps) const {
    const uint32_t fences = warp.wgmma.fences, shape = columns * 8 + typeA.bytes;
    const auto missingFence = [&](const char* since) {
      warp.fail(Rule::WgmmaFence, 0, std::string("no wgmma.fence has run since ") + since);
    };
    if (fences == 0) missingFence("the kernel began");
    for (int r = 0; registerA() && r < 4; ++r) {
      RegisterState& state = warp.registers.states[warp.instruction->sources[r].slot];
      if (state.writtenAt == fences) missingFence("the A registers were written");
      state.operandOf = warp.wgmma.issued;
    }
    for (const Operand accumulator : warp.instruction->results) {
      RegisterState& state = warp.registers.states[accumulator.slot];
      if (state.operandOf > warp.wgmma.awaited)
        warp.failInFlight("writes an A register", state.operandOf);
      // Multiplies of one shape may follow each other on the same accumulators.
      if (state.readAt == fences || (state.writtenAt == fences && state.shape != shape))
        missingFence("the accumulators were last used");
      // ptxas may put new accumulators in registers that the results of that wait went through.
      if (!keeps && state.shape != shape && warp.wgmma.fencesAtWait == fences)
        missingFence("the last wait, and this multiply starts new accumulators");
      state.accumulatorOf = warp.wgmma.issued;
      state.shape = shape;
    }
  }

  Tainted loadA(Warp& warp, TensorCore& core) const {
    if (!registerA())
      return readMatrix(warp, Descriptor(warp, warp.value(0, 0), typeA, transposeA), typeA,
                        TensorCore::rows * (warp.index % Warpgroup::warps), TensorCore::rows,
                        [&](int row, int k, float value) { core.a(row, k) = value; });
    Tainted tainted;
    for (int r = 0; r < 4; ++r) {
      core.loadFragmentA(typeA, r, warp.source(r));
      const RegisterState& state = warp.registers.states[warp.instruction->sources[r].slot];
      for (const int lane : EachLane{state.undefined}) tainted.set(lane / 4 + 8 * (r % 2));
    }
    return tainted;
  }

  void propagateTaint(Warp& warp, const Tainted& rows, const Tainted& cols, bool keeps) const {
    const bool fresh = rows.any() || cols.any();
    for (int r = 0; r < columns / 2; ++r) {
      const RegisterState& state = warp.registers.states[warp.instruction->results[r].slot];
      const Lanes kept = keeps ? state.undefined : 0;
      const Lanes added = !fresh ? 0 : lanesWhere([&](int lane) {
        return rows[lane / 4 + 8 * (r / 2 % 2)] || cols[8 * (r / 4) + 2 * (lane % 4) + r % 2];
      });
      for (const int lane : EachLane{kept | added})
        warp.markUndefined(r, lane, 0xf, kept ? state.origin : warp.instruction->line);
    }
  }

  void operator()(Warp& warp) const {
    joinWarpgroup(warp);
    const bool keeps = hasLane(warp.predicate(sourceB + 1), 0);
    claimRegisters(warp, keeps);
    TensorCore core;
    const Tainted taintedRows = loadA(warp, core);
    const Tainted taintedColumns =
        readMatrix(warp, Descriptor(warp, warp.value(sourceB, 0), typeB, transposeB), typeB, 0,
                   columns, [&](int column, int k, float value) { core.b(column, k) = value; });
    const int depth = 32 / typeA.bytes;
    for (int i = 0; negate && i < TensorCore::rows * depth; ++i) core.a(i / depth, i % depth) *= -1;

    alignas(32) static constexpr float zeros[warpSize] = {};
    for (int j = 0; j < columns / 8; ++j) {
      float* to[4];
      const float* from[4];
      for (int r = 0; r < 4; ++r) {
        to[r] = warp.registers.lanesOf<float>(warp.instruction->results[4 * j + r]);
        from[r] = keeps ? to[r] : zeros;
      }
      core.multiply(j, depth, from, to);
    }
    propagateTaint(warp, taintedRows, taintedColumns, keeps);
  }
};

void decodeWgmmaMultiply(Decoder& d) {
  const auto [m, n, k] = d.takeShape();
  const auto [typeA, typeB] = takeInputTypes(d);
  if (m != 64 || n % 8 || n > TensorCore::maxColumns || k * typeA.bytes != 32)
    d.reject("unknown shape");
  const bool registerA = d.operand(1).kind == Expr::List, transposable = typeA.bytes == 2;
  if (std::ssize(d.elements(0)) != n / 2 || (registerA && d.elements(1).size() != 4))
    d.reject("wrong number of registers");
  if (d.operandCount() != 6 + (transposable ? 2 - registerA : 0))
    d.reject("wrong number of operands");
  for (const Expr& accumulator : d.elements(0)) d.result(accumulator, f32);
  for (const Expr& a : d.elements(1)) registerA ? d.payload(a, b32) : d.source(a, b64);
  const int sourceB = d.source(2, b64);
  d.source(3, pred);
  if (std::abs(d.literal(4)) != 1 || std::abs(d.literal(5)) != 1)
    d.reject("a scale must be 1 or -1");
  d.instruction.effect = Effect::Wgmma;
  d.instruction.run = Wgmma{typeA,
                            typeB,
                            n,
                            sourceB,
                            d.literal(4) != d.literal(5),
                            transposable && !registerA && d.literal(6),
                            transposable && d.literal(d.operandCount() - 1)};
}

// A wgmma belongs to the warpgroup, so it cannot finish before all four warps have issued it. That
// is why one thread may release a buffer for all four after its own wait.
void waitForMultiplies(Warp& warp, size_t mayRemain) {
  const std::vector<uint32_t>& commits = warp.wgmma.issuedAtCommit;
  if (commits.size() <= mayRemain) return;
  const uint32_t finished = commits[commits.size() - 1 - mayRemain];
  if (finished <= warp.wgmma.awaited) return;
  Warpgroup& group = warp.warpgroup();
  const int first = warp.index / Warpgroup::warps * Warpgroup::warps;
  for (int i = first; i < first + Warpgroup::warps; ++i)
    if (warp.block.warps[i].wgmma.issued < finished)
      return warp.sleep(group.issues, Warp::Wake::Repeat);
  warp.wgmma.awaited = finished;
  warp.wgmma.fencesAtWait = warp.wgmma.fences;
  warp.clock.observe(allLanes, group.agent, finished);
  warp.block.shared.markAwaited(group.agent, finished);
}

void decodeWgmma(Decoder& d) {
  enum Operation { Multiply, Fence, Commit, Wait };
  d.requireSm90a();
  const int operation = d.expectOneOf({"mma_async", "fence", "commit_group", "wait_group"});
  d.expect("sync");
  d.expect("aligned");
  d.instruction.gather = Gather::All;
  Handler& run = d.instruction.run;
  if (operation == Multiply)
    decodeWgmmaMultiply(d);
  else if (operation == Fence)
    run = [](Warp& warp) { ++warp.wgmma.fences; };
  else if (operation == Commit)
    run = [](Warp& warp) { warp.wgmma.issuedAtCommit.push_back(warp.wgmma.issued); };
  else
    run = [count = d.literal(0)](Warp& warp) { waitForMultiplies(warp, count); };
}

} // namespace

bool decodeMatrix(Decoder& d) {
  if (d.opcode() == "mma")
    decodeMma(d);
  else if (d.opcode() == "wgmma")
    decodeWgmma(d);
  else
    return false;
  return true;
}

} // namespace gpusim
