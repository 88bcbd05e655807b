// Lowers the body of a `tile.grid` to loops over vectors in scratch memory. This file walks the
// body and assigns each tile a buffer. The other files in this directory build the loops.

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"
#include "passes/cpu/vectorize/ElementwiseLoops.h"
#include "passes/cpu/vectorize/GatherScatter.h"
#include "passes/cpu/vectorize/HoistInvariants.h"
#include "passes/cpu/vectorize/LoadStore.h"
#include "passes/cpu/vectorize/Random.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

bool isTile(Value value) { return tile::isTile(value.getType()); }

/// Whether this use reads only the element that its op is about to write.
bool readsOwnElement(OpOperand& use) {
  Operation* user = use.getOwner();
  return isa<tile::MapOp>(user) || (isa<tile::DotOp>(user) && use.getOperandNumber() == 2) ||
         (isa<tile::RowMaxOp, tile::RowSumOp>(user) && use.getOperandNumber() == 1);
}

/// Returns the loop-carried tile that the result of `op` replaces and may overwrite, or null.
Value findOverwritableTile(Operation* op) {
  auto loop = dyn_cast<scf::ForOp>(op->getParentOp());
  if (!loop) return nullptr;
  for (auto [iterArg, yielded] : llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues())) {
    const auto isReadBeforeWrite = [&](OpOperand& use) {
      Operation* reader = op->getBlock()->findAncestorOpInBlock(*getFusionRoot(use.getOwner()));
      return reader == op ? readsOwnElement(use) : reader->isBeforeInBlock(op);
    };
    if (yielded == op->getResult(0) && llvm::all_of(iterArg.getUses(), isReadBeforeWrite))
      return iterArg;
  }
  return nullptr;
}

class Vectorizer {
public:
  Vectorizer(VectorEmitter& builder, tile::GridOp grid)
      : builder(builder), grid(grid), context(builder, grid) {}

  LogicalResult run(ValueRange indices) {
    context.scalars.map(grid.getBody()->getArguments(), indices);

    if (failed(lowerBlock(*grid.getBody()))) return failure();
    context.scratch.finalizeSize();
    return success();
  }

private:
  LogicalResult lowerBlock(Block& block) {
    context.live.emitRowCounts(block, builder, context.scalars);
    for (Operation& op : block) {
      if (isa<scf::YieldOp>(op)) break;
      builder.setLoc(op.getLoc());
      if (failed(lower(&op))) return failure();
      context.scratch.release(&op);
    }
    return success();
  }

  LogicalResult lower(Operation* op) {
    if (auto loop = dyn_cast<scf::ForOp>(op)) return lowerLoop(loop);
    if (auto dot = dyn_cast<tile::DotOp>(op); dot && dot.getLhsTransposed() && dot.getTransposed())
      return op->emitOpError("cannot be vectorised with both operands transposed");
    if (auto load = dyn_cast<tile::LoadOp>(op))
      lowerLoad(context, load);
    else if (auto store = dyn_cast<tile::StoreOp>(op))
      lowerStore(context, store);
    else if (auto accumulate = dyn_cast<tile::AccumulateOp>(op);
             accumulate && !accumulate.getAtomic())
      lowerAccumulate(context, accumulate);
    else if (auto scatter = dyn_cast<tile::ScatterAddOp>(op); scatter && !scatter.getAtomic())
      lowerScatterAdd(context, scatter);
    else if (auto any = dyn_cast<tile::AnyOp>(op))
      context.scalars.map(any.getResult(), lowerAny(context, any));
    else if (auto random = dyn_cast<tile::RandomOp>(op))
      lowerRandom(context, random);
    else if (auto splat = dyn_cast<tile::SplatOp>(op))
      lowerSplat(splat);
    else if (isa<tile::MapOp, tile::DotOp, tile::RowMaxOp, tile::RowSumOp, tile::TruncFOp>(op))
      lowerComputation(op);
    else if (hasTiles(op))
      return op->emitOpError("cannot be vectorised");
    else
      builder.clone(*op, context.scalars);
    return success();
  }

  static bool hasTiles(Operation* root) {
    return root
        ->walk([](Operation* op) {
          const bool found =
              llvm::any_of(op->getOperands(), isTile) || llvm::any_of(op->getResults(), isTile);
          return found ? WalkResult::interrupt() : WalkResult::advance();
        })
        .wasInterrupted();
  }

  Buffer& getBuffer(Value tile) { return context.tiles[tile].getDefault(tile::getRowCount(tile)); }

  /// A splat needs a buffer only if it is a matmul operand or is written to memory.
  void lowerSplat(tile::SplatOp splat) {
    if (llvm::any_of(splat->getUses(), [](OpOperand& use) {
          return isWrite(use.getOwner()) || isa<tile::ScatterAddOp>(use.getOwner()) ||
                 (isa<tile::DotOp>(use.getOwner()) && !readsOwnElement(use));
        }))
      computeTile(splat);
  }

  void lowerComputation(Operation* op) {
    if (op->hasAttr(kFused)) return;
    if (op->getNumOperands() > 0 && isSink(op, op->getOperand(0)) && !fusedSinks.contains(op))
      buildLoopNest(context, op->getOperand(0), {}, op, op);
    if (!isa<tile::TruncFOp>(op)) computeTile(op);
  }

  /// Returns whether a tile that defaults to panels is cheaper to compute in row-major layout,
  /// because its operands have that layout or it is written directly to memory.
  bool prefersRowMajor(Operation* op) {
    if (!hasLanesAlongRows(tile::getRowCount(op->getResult(0)))) return false;
    if (auto dot = dyn_cast<tile::DotOp>(op)) return dot.getLhsTransposed();
    if (isa<tile::SplatOp>(op)) return llvm::any_of(op->getUsers(), isWrite);
    return isa<tile::MapOp>(op) && llvm::all_of(op->getUsers(), isWrite) &&
           llvm::all_of(op->getOperands(),
                        [&](Value input) { return bool(context.tiles.lookup(input).rowMajor); });
  }

  void computeTile(Operation* op) {
    Value tile = op->getResult(0);
    if (prefersRowMajor(op)) {
      const Buffer target =
          context.scratch.allocateRowMajor(tile::getRowCount(tile), tile::getColumnCount(tile),
                                           tile::elementOf(tile), findLastUse(tile));
      buildLoopNest(context, tile, target, op);
      context.tiles[tile].rowMajor = target;
      return;
    }

    SmallVector<Operation*> sinks;
    bool isRead = false;
    for (OpOperand& use : tile.getUses()) {
      Operation* user = use.getOwner();
      if (use.getOperandNumber() == 0 && isSink(user, tile) && user->getBlock() == op->getBlock())
        sinks.push_back(user);
      else
        isRead = true;
    }
    fusedSinks.insert_range(sinks);
    if (!isRead) return buildLoopNest(context, tile, {}, op, sinks);

    Value replaced = findOverwritableTile(op);
    const Buffer target =
        replaced ? getBuffer(replaced) : context.scratch.allocateDefault(tile, findLastUse(tile));
    buildLoopNest(context, tile, target, op, sinks);
    getBuffer(tile) = getToeplitzView(builder, op, target);
  }

  /// Returns the buffer of a loop-carried tile. Reuses that of a preceding loop's result if
  /// possible.
  Buffer initializeIterArg(scf::ForOp loop, Value initial) {
    if (initial.getDefiningOp<scf::ForOp>() && initial.hasOneUse() &&
        initial.getParentBlock() == loop->getBlock())
      return getBuffer(initial);
    const Buffer buffer = context.scratch.allocateDefault(initial, loop->getParentOp());
    buildLoopNest(context, initial, buffer, loop);
    return buffer;
  }

  /// Copies the yielded tiles into the loop's buffers, with parallel-copy semantics.
  void copyYieldedTiles(scf::ForOp loop) {
    SmallVector<std::pair<Value, Buffer>> moves;
    for (auto [iterArg, yielded] : llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues())) {
      if (!isTile(iterArg)) continue;
      const Buffer target = getBuffer(iterArg);
      if (context.tiles.contains(yielded) &&
          Value(getBuffer(yielded).matrix.address) == Value(target.matrix.address))
        continue;
      if (llvm::is_contained(loop.getRegionIterArgs(), yielded)) {
        // `yielded` may be overwritten before it is read, so copy it to a temporary buffer, keyed
        // by the loop result.
        const Buffer temporary = context.scratch.allocateDefault(yielded, loop);
        buildLoopNest(context, yielded, temporary, loop);
        Value result = loop.getResult(iterArg.getArgNumber() - 1);
        getBuffer(result) = temporary;
        moves.emplace_back(result, target);
      } else {
        moves.emplace_back(yielded, target);
      }
    }
    for (const auto& [source, target] : moves) buildLoopNest(context, source, target, loop);
  }

  LogicalResult lowerLoop(scf::ForOp loop) {
    const auto filterScalars = [](auto values) {
      return llvm::to_vector_of<Value>(llvm::make_filter_range(values, std::not_fn(isTile)));
    };
    const auto getLoweredScalars = [&](auto values) {
      return llvm::map_to_vector(filterScalars(values),
                                 [&](Value x) { return context.getScalar(x); });
    };
    for (auto [iterArg, initial] : llvm::zip(loop.getRegionIterArgs(), loop.getInitArgs())) {
      if (!isTile(iterArg)) continue;
      const Buffer buffer = initializeIterArg(loop, initial);
      getBuffer(iterArg) = buffer;
    }

    auto loweredLoop = scf::ForOp::create(
        builder, context.getScalar(loop.getLowerBound()), context.getScalar(loop.getUpperBound()),
        context.getScalar(loop.getStep()), getLoweredScalars(loop.getInitArgs()),
        [](OpBuilder&, Location, Value, ValueRange) {});
    context.scalars.map(filterScalars(loop.getBody()->getArguments()),
                        loweredLoop.getBody()->getArguments());
    builder.setInsertionPointToStart(loweredLoop.getBody());
    if (failed(lowerBlock(*loop.getBody()))) return failure();
    context.nextTiles.clear();
    copyYieldedTiles(loop);
    scf::YieldOp::create(builder, getLoweredScalars(loop.getYieldedValues()));
    context.scratch.release(loop.getBody()->getTerminator());
    builder.setInsertionPointAfter(loweredLoop);

    context.scalars.map(filterScalars(loop.getResults()), loweredLoop.getResults());
    for (auto [iterArg, result] : llvm::zip(loop.getRegionIterArgs(), loop.getResults())) {
      if (!isTile(iterArg)) continue;
      const Buffer buffer = getBuffer(iterArg);
      getBuffer(result) = buffer;
    }
    return success();
  }

  VectorEmitter& builder;
  tile::GridOp grid;
  LoweringContext context;
  DenseSet<Operation*> fusedSinks; ///< Sinks already computed in their operand's loop.
};

/// Determines the lane count. A vector of wider integers occupies two registers.
int64_t getMaxFloatBytes(tile::GridOp grid) {
  int64_t bytes = 4;
  grid.walk([&](Operation* op) {
    for (Value result : op->getResults())
      if (isTile(result) && tile::elementOf(result).isF64()) bytes = 8;
  });
  return bytes;
}

} // namespace

LogicalResult hoistInvariants(ModuleOp module, CpuLevel /*level*/) {
  llvm::for_each(collect<tile::MapOp>(module), hoistUniforms);
  return success();
}

LogicalResult vectorize(ModuleOp module, CpuLevel level) {
  const int64_t vectorBytes = level == CpuLevel::Portable ? 16 : level == CpuLevel::Avx2 ? 32 : 64;
  const int64_t registerCount = level >= CpuLevel::Avx512 ? 32 : 16;
  // Not a separate pass, because the verifier rejects the resulting maps.
  llvm::for_each(collect<tile::MapOp>(module), hoistDiagonals);
  for (tile::GridOp grid : collect<tile::GridOp>(module)) {
    VectorEmitter builder(grid, vectorBytes, registerCount, vectorBytes / getMaxFloatBytes(grid));
    Operation* lowered = builder.cloneWithoutRegions(*grid.getOperation());
    Block* body = builder.createBlock(&lowered->getRegion(0));
    for (Value index : grid.getBody()->getArguments())
      body->addArgument(index.getType(), index.getLoc());
    if (failed(Vectorizer(builder, grid).run(body->getArguments()))) return failure();
    grid.erase();
    lowerScalarAccesses(builder, lowered->getParentOp());
  }
  simplify(module);
  return success();
}

} // namespace attnc::cpu
