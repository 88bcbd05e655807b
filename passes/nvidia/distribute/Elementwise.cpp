// Maps and row reductions on the registers of a fragment.

#include "ir/dialects/Attn.h"
#include "passes/nvidia/distribute/Lowerings.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attnc {
namespace {

/// Uses approximate instructions unless an op is marked exact. CUDA's accurate versions take
/// several instructions or a call.
void useHardwareMath(ThreadBuilder& thread, Block& region) {
  static const llvm::StringMap<Instruction> instructions{
      {"math.exp2", {"exp2_approx", "ex2.approx.ftz.f32 $r, $0;", "", true}},
      {"math.log2", {"log2_approx", "lg2.approx.ftz.f32 $r, $0;", "", true}},
      {"math.tanh", {"tanh_approx", "tanh.approx.f32 $r, $0;", "", true}},
      {"arith.divf", {"divide", "div.full.f32 $r, $0, $1;", "", true}}};
  OpBuilder::InsertionGuard guard(thread);
  for (Operation& op : llvm::make_early_inc_range(region)) {
    op.setLoc(thread.getUnknownLoc());
    const auto found = instructions.find(op.getName().getStringRef());
    if (found == instructions.end() || op.hasAttr(attn::kExact)) continue;
    const Instruction& instruction = found->second;
    thread.setInsertionPoint(&op);
    op.getResult(0).replaceAllUsesWith(
        thread.ptx(instruction, op.getOperands(), thread.getF32Type()));
    op.erase();
  }
}

/// NVRTC's compile time is superlinear in the size of a loop body, and a larger body would not fit
/// in the instruction cache.
constexpr int kMaxUnrolledInstructions = 16384;

bool isLongLibraryFunction(Operation& op) {
  return isa<math::SinOp, math::CosOp, math::PowFOp>(op);
}

/// Each inlined copy costs NVRTC about 0.1 s. A call serialises wgmma, so a few are still inlined.
void outlineLibraryFunctions(Block& region) {
  constexpr int kMaxInlinedCount = 16;
  if (llvm::count_if(region, isLongLibraryFunction) <= kMaxInlinedCount) return;
  for (Operation& op : llvm::make_filter_range(region, isLongLibraryFunction))
    op.setAttr(nv::kNoInline, UnitAttr::get(op.getContext()));
}

int estimateInstructionCount(Block& region) {
  int count = 0;
  for (Operation& op : region) {
    if (isLongLibraryFunction(op))
      count += 100;
    else if (isa<math::ExpOp, math::LogOp, math::Log2Op, math::TanhOp, math::SqrtOp, arith::DivFOp,
                 arith::RemFOp, arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp>(op))
      count += 20;
    else
      ++count;
  }
  return count;
}

template <typename Combine> Value reduceAcrossQuad(ThreadBuilder& thread, Value value) {
  for (int mask : {1, 2}) value = Combine::create(thread, value, thread.shuffleXor(value, mask));
  return value;
}

/// Reduces each row within this thread. `finish` receives that partial result and the row's initial
/// value.
template <typename Combine, typename Op>
void reduceRows(ThreadBuilder& thread, Op op, function_ref<Value(Value, Value)> finish) {
  const FragmentLayout fragment = thread.getFragmentLayout(op.getValue());
  Value values = thread.registersByValue[op.getValue()],
        initial = thread.registersByValue[op.getInitial()];
  Value result = thread.allocateTile(op);
  thread.buildUnrolledLoop(fragment.rows, "row", [&](IntValue row) {
    auto getElement = [&](IntValue column) {
      return thread.get(values, fragment.getRegisterIndex(row, column));
    };
    thread.set(result, row, getElement(thread.i32(0)));
    thread.buildUnrolledLoop(fragment.columns - 1, "column", [&](IntValue column) {
      thread.set(result, row,
                 Combine::create(thread, thread.get(result, row), getElement(column + 1)));
    });
    thread.set(result, row, finish(thread.get(result, row), thread.get(initial, row)));
  });
}

template <typename Combine, typename Op> void reduceRowsAcrossQuad(ThreadBuilder& thread, Op op) {
  reduceRows<Combine>(thread, op, [&](Value partial, Value initial) -> Value {
    return Combine::create(thread, reduceAcrossQuad<Combine>(thread, partial), initial);
  });
}

} // namespace

void lower(ThreadBuilder& thread, tile::SplatOp splat) {
  Value result = thread.allocateTile(splat);
  thread.buildUnrolledLoop(getRegisterCount(result), "n",
                           [&](IntValue n) { thread.set(result, n, splat.getValue()); });
}

void lower(ThreadBuilder& thread, tile::MapOp map) {
  useHardwareMath(thread, *map.getBody());
  outlineLibraryFunctions(*map.getBody());
  const FragmentLayout fragment = thread.getFragmentLayout(map);
  const Value registers = thread.allocateTile(map);
  // Dynamic indexing puts arrays in local memory, so a loop that is not unrolled works on copies.
  const bool isUnrolled =
      estimateInstructionCount(*map.getBody()) * fragment.size() <= kMaxUnrolledInstructions;
  DenseMap<Value, Value> arrays;
  for (Value input : map.getInputs())
    arrays[input] = isUnrolled ? thread.registersByValue[input]
                               : thread.copyRegisters(thread.registersByValue[input], "input");
  const Value result =
      isUnrolled ? registers : thread.allocate(fragment.size(), tile::elementOf(map), "result");
  auto computeElement = [&](IntValue n) {
    const IntValue row = fragment.getRow(n), column = fragment.getColumn(n);
    auto elements = llvm::map_to_vector(map.getInputs(), [&](Value input) {
      const FragmentLayout inputLayout = thread.getFragmentLayout(input);
      const bool sameShape = tile::typeOf(input).getShape() == map.getType().getShape();
      return thread.get(arrays[input], sameShape ? n : inputLayout.getRegisterIndex(row, column));
    });
    auto getCoordinate = [&](int dim) -> Value {
      return dim == 0 ? thread.getTileRow(fragment, row) : thread.getTileColumn(fragment, column);
    };
    thread.set(result, n,
               tile::inlineScalarRegion(thread, *map.getBody(), elements, getCoordinate));
  };
  if (isUnrolled) return thread.buildUnrolledLoop(fragment.size(), "n", computeElement);
  // NVRTC would unroll a loop whose trip count it knows.
  Value count = thread.ptx({"opaque", "mov.b32 $r, $0;", "", /*pure=*/true},
                           Value(thread.i32(fragment.size())), thread.getI32Type());
  thread.loop(thread.i32(0), count, computeElement);
  thread.assign(registers, result);
}

void lower(ThreadBuilder& thread, tile::TruncFOp truncation) {
  Value source = thread.registersByValue[truncation.getValue()],
        result = thread.allocateTile(truncation);
  thread.buildUnrolledLoop(getRegisterCount(result), "n", [&](IntValue n) {
    Value low = thread.get(source, n * 2), high = thread.get(source, n * 2 + 1);
    thread.set(result, n, thread.pack(low, high, tile::elementOf(truncation)));
  });
}

void lower(ThreadBuilder& thread, tile::RowMaxOp op) {
  reduceRowsAcrossQuad<arith::MaxNumFOp>(thread, op);
}
void lower(ThreadBuilder& thread, tile::RowSumOp op) {
  reduceRowsAcrossQuad<arith::AddFOp>(thread, op);
}

void lower(ThreadBuilder& thread, tile::AnyOp op) {
  Value values = thread.registersByValue[op.getValue()],
        bits = thread.allocate(1, thread.getI32Type(), "any");
  const IntValue zero = thread.i32(0);
  thread.set(bits, zero, zero);
  thread.buildUnrolledLoop(getRegisterCount(values), "n", [&](IntValue n) {
    Value accumulated = thread.get(bits, zero);
    thread.set(bits, zero, arith::OrIOp::create(thread, accumulated, thread.get(values, n)));
  });
  Value anyInBlock =
      thread.ptx({"any_in_block", "{ .reg .pred p; setp.ne.u32 p, $0, 0; "
                                  "bar.red.or.pred p, 0, p; selp.u32 $r, 1, 0, p; }"},
                 thread.get(bits, zero), thread.getI32Type());
  op.replaceAllUsesWith(Value(thread(anyInBlock).equals(1)));
}

void lower(ThreadBuilder& thread, nv::ThreadReduceAddOp op) {
  reduceRows<arith::AddFOp>(thread, op, [&](Value partial, Value initial) -> Value {
    return arith::AddFOp::create(thread, partial, initial);
  });
}

void lower(ThreadBuilder& thread, nv::QuadReduceAddOp op) {
  Value partialSums = thread.registersByValue[op.getParts()], result = thread.allocateTile(op);
  thread.buildUnrolledLoop(getRegisterCount(result), "row", [&](IntValue row) {
    thread.set(result, row, reduceAcrossQuad<arith::AddFOp>(thread, thread.get(partialSums, row)));
  });
}

} // namespace attnc
