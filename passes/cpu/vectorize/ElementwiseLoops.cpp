#include "passes/cpu/vectorize/ElementwiseLoops.h"

#include "passes/cpu/Passes.h"
#include "passes/cpu/vectorize/GatherScatter.h"
#include "passes/cpu/vectorize/LoadStore.h"
#include "passes/cpu/vectorize/MatmulMicrokernel.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/Support/SaveAndRestore.h"

#include <cmath>

using namespace mlir;

namespace attnc::cpu {
namespace {

/// The number of vectors per register block in a loop nest without a dot.
constexpr int64_t kMapVectorCount = 4;

class LoopNest {
public:
  LoopNest(LoweringContext& context, Value root, const Buffer& target, ArrayRef<Operation*> sinks,
           Operation* user)
      : context(context), builder(context.builder), root(root), target(target),
        rowCount(tile::getRowCount(root)), columnCount(tile::getColumnCount(root)),
        lanesAlongRows(target ? target.panelHeight != 0
                              : hasLanesAlongRows(rowCount) && !isa<tile::AnyOp>(user)),
        panelHeight(lanesAlongRows ? context.scratch.getPanelHeight(rowCount)
                                   : std::min(rowCount, kMapVectorCount)),
        height(lanesAlongRows ? panelHeight / builder.laneCount : panelHeight) {
    prepareSources(root, user);
    if (matmulBlockColumns && lanesAlongRows) nextTiles = std::exchange(context.nextTiles, {});
    for (Operation* sink : sinks) {
      Value result = sink->getResult(0);
      if (isa<tile::TruncFOp>(sink)) {
        prepareTruncation(result);
      } else {
        reductions.push_back(sink);
        context.partials[sink] = context.scratch.allocateDefault(result, sink);
      }
    }
  }

  void run() {
    const auto buildPanel = [&](IntValue row, int64_t count, ValueRange) {
      for (auto& [dot, microkernel] : microkernels) microkernel.beginPanel(row);
      Vectors partials;
      for (Operation* reduction : reductions) partials.append(height, buildIdentity(reduction));
      partials = builder.stripMine(columnCount, getBlockColumns(), partials,
                                   [&](IntValue column, int64_t width, ValueRange iterArgs) {
                                     const RegisterBlock block(row, column, count, width,
                                                               lanesAlongRows, builder.laneCount);
                                     prefetchNextTiles(block, width);
                                     return consumeBlock(block, evaluate(root, block), iterArgs);
                                   });
      storePartials(row, partials);
      return Vectors{};
    };
    std::optional<IndexRange> livePanels;
    if (hasLanesAlongRows(rowCount))
      livePanels = {builder.i64(0), context.getLiveRowCount(root).ceilDiv(panelHeight)};
    builder.stripMine(lanesAlongRows ? roundUp(rowCount, panelHeight) : rowCount, panelHeight, {},
                      buildPanel, livePanels);
  }

  /// Builds an i1 that is true if any element is nonzero.
  Value buildAnyReduction() {
    const auto isBytes = [](const auto& source) {
      return tile::elementOf(source.first).isInteger(8);
    };
    const llvm::SaveAndRestore laneCount(
        builder.laneCount, llvm::all_of(sources, isBytes) && !sources.empty() ? builder.vectorBytes
                                                                              : builder.laneCount);
    Value allFalse = buildConstant(builder, builder.getVectorType(builder.getI1Type()), 0);
    const auto reduceRow = [&](IntValue row, int64_t, ValueRange initial) {
      const auto reduceBlock = [&](IntValue column, int64_t width, ValueRange iterArgs) {
        const RegisterBlock block(row, column, 1, width, /*lanesAlongRows=*/false,
                                  builder.laneCount);
        Value found = iterArgs.front();
        for (auto [slice, vector] : llvm::zip(block.slices, evaluate(root, block))) {
          Value isSet = arith::CmpIOp::create(builder, arith::CmpIPredicate::ne, vector,
                                              buildConstant(builder, vector.getType(), 0));
          found =
              arith::OrIOp::create(builder, found, builder.keepLanes(isSet, slice.count, allFalse));
        }
        return Vectors{found};
      };
      return builder.stripMine(columnCount, kMapVectorCount * builder.laneCount, initial,
                               reduceBlock);
    };
    // Exit early: the first row often has a nonzero element.
    const Vectors first = reduceRow(builder.i64(0), 1, allFalse);
    const IndexRange remainingRows{
        builder.i64(1), builder.isAnyBitSet(first).select(builder.i64(1), builder.i64(rowCount))};
    return builder.isAnyBitSet(builder.stripMine(rowCount, 1, first, reduceRow, remainingRows));
  }

private:
  /// Collects the buffers that `tile` is computed from, transposing any that has the wrong layout.
  void prepareSources(Value tile, Operation* user) {
    if (tile.getDefiningOp<tile::SplatOp>() || sources.contains(tile)) return;
    if (context.tiles.contains(tile)) {
      const bool usesPanels = lanesAlongRows && hasLanesAlongRows(tile::getRowCount(tile));
      sources[tile] =
          usesPanels ? getPanelBuffer(context, tile, user) : getRowMajorBuffer(context, tile, user);
    } else if (auto dot = tile.getDefiningOp<tile::DotOp>()) {
      const MatmulMicrokernel& microkernel =
          microkernels.try_emplace(dot, context, dot).first->second;
      matmulBlockColumns = microkernel.getBlockColumns();
      panelHeight = microkernel.getBlockRows();
      if (dot.getAccumulator()) prepareSources(dot.getAccumulator(), user);
    } else if (auto map = tile.getDefiningOp<tile::MapOp>()) {
      for (Value input : map.getInputs()) prepareSources(input, user);
    } else {
      prepareSources(tile.getDefiningOp()->getOperand(1), user);
    }
  }

  /// Allocates bf16 buffers for an A operand, packed in pairs along the reduction axis.
  void prepareTruncation(Value truncated) {
    TileBuffers& buffers = context.tiles[truncated];
    for (Operation* user : truncated.getUsers()) {
      const bool isLhsTransposed = cast<tile::DotOp>(user).getLhsTransposed();
      if (!isLhsTransposed && !buffers.panelMajor) {
        buffers.panelMajor = context.scratch.allocatePanels(
            rowCount, (columnCount + 1) / 2, builder.getI32Type(), findLastUse(truncated));
        columnPairs.push_back(buffers.panelMajor);
      } else if (isLhsTransposed && !buffers.rowPairs) {
        bf16Buffers.push_back(context.scratch.allocatePanels(
            rowCount, columnCount, builder.getBF16Type(), findLastUse(truncated)));
        const Matrix& unpaired = bf16Buffers.back().matrix;
        buffers.rowPairs = {
            {unpaired.address, builder.getI32Type(), builder.i64(4), unpaired.columnStride},
            rowCount / 2,
            columnCount,
            panelHeight / 2,
            columnCount};
      }
    }
  }

  int64_t getBlockColumns() const {
    if (matmulBlockColumns) return matmulBlockColumns;
    return kMapVectorCount / height * (lanesAlongRows ? 1 : builder.laneCount);
  }

  /// Each block prefetches a few rows of the next iteration's tiles, overlapped with its FMAs.
  void prefetchNextTiles(const RegisterBlock& block, int64_t width) {
    const int64_t area = roundUp(rowCount, panelHeight) * columnCount;
    for (const Buffer& tile : nextTiles) {
      IntValue first =
          (block.row * columnCount + block.column * panelHeight) * tile.rowCount / area;
      const Matrix start = builder.getSubmatrix(tile.matrix, first, builder.i64(0));
      for (int64_t row = 0; row * area < width * panelHeight * tile.rowCount; ++row)
        for (int64_t x = 0; x < tile.columnCount;
             x += kCacheLineBytes / getByteWidth(start.element))
          builder.prefetch(builder.getSubmatrix(start, row, x));
    }
  }

  /// If `isNeeded` is non-null and false at run time, the result is unspecified.
  Vectors evaluate(Value tile, const RegisterBlock& block, Value isNeeded = nullptr) {
    if (sources.contains(tile))
      return llvm::map_to_vector(read(sources[tile], block), [&](Value stored) {
        return builder.convert(stored, tile::elementOf(tile));
      });
    Operation* op = tile.getDefiningOp();
    if (auto splat = dyn_cast<tile::SplatOp>(op))
      return Vectors(block.slices.size(), builder.splat(context.getScalar(splat.getValue())));
    if (auto map = dyn_cast<tile::MapOp>(op)) return evaluateMap(map, block);

    // Accumulate from zero and add the initial value afterwards, which reduces the rounding error
    // of a long reduction loop.
    auto dot = dyn_cast<tile::DotOp>(op);
    Vectors result = dot ? microkernels.find(op)->second.multiply(block, isNeeded)
                         : read(context.partials[op], block);
    if (Value initial = dot ? dot.getAccumulator() : op->getOperand(1))
      for (auto [vector, other] : llvm::zip(result, evaluate(initial, block)))
        vector = combine(op, vector, other);
    return result;
  }

  /// Reads a block, broadcasting the buffer's dims of size 1.
  Vectors read(const Buffer& buffer, const RegisterBlock& block) {
    const bool variesByRow = buffer.rowCount > 1, variesByColumn = buffer.columnCount > 1;
    IntValue zero = builder.i64(0);
    const Matrix start = context.scratch.getSubmatrix(buffer, variesByRow ? block.row : zero,
                                                      variesByColumn ? block.column : zero);
    DenseMap<std::pair<int64_t, int64_t>, Value> loadedVectors;
    return llvm::map_to_vector(block.slices, [&](const RegisterBlock::VectorSlice& slice) {
      const std::pair position{variesByRow ? slice.row : 0, variesByColumn ? slice.column : 0};
      Value& vector = loadedVectors[position];
      if (vector) return vector;
      const Matrix element = builder.getSubmatrix(start, position.first, position.second);
      return vector = (lanesAlongRows ? variesByRow : variesByColumn)
                          ? builder.readLanes(element, slice.count)
                          : builder.splat(builder.read(element, element.element));
    });
  }

  Vectors buildPositions(int dim, const RegisterBlock& block) {
    IntValue start = builder(builder.splat((dim == 0 ? block.row : block.column).toI32()));
    return llvm::map_to_vector(block.slices, [&](const RegisterBlock::VectorSlice& slice) -> Value {
      IntValue offset = builder(builder.splat(builder.i32(dim == 0 ? slice.row : slice.column)));
      return start +
             (lanesAlongRows == (dim == 0) ? offset + builder(builder.buildLaneIndices()) : offset);
    });
  }

  IntValue countInBoundsLanes(const RegisterBlock& block, const RegisterBlock::VectorSlice& slice) {
    if (!lanesAlongRows || rowCount % panelHeight == 0) return builder.i32(slice.count);
    return builder.i32(rowCount - slice.row) - block.row.toI32();
  }

  /// Maps each non-uniform value of a map's body to its vectors for one block.
  using VectorMap = DenseMap<Value, Vectors>;

  Vectors getVectors(Value scalar, const RegisterBlock& block, const VectorMap& varying) {
    if (const auto found = varying.find(scalar); found != varying.end()) return found->second;
    return Vectors(block.slices.size(), builder.splat(context.getScalar(scalar)));
  }

  /// Applies the scalar `op` to a whole block, so that adjacent instructions are independent.
  void vectorizeOp(Operation& op, const RegisterBlock& block, VectorMap& varying) {
    if (auto position = dyn_cast<tile::PositionOp>(op)) {
      varying[position] = buildPositions(static_cast<int>(position.getDim()), block);
      return;
    }
    if (auto fetch = dyn_cast<tile::LoadScalarOp>(op)) {
      for (auto [slice, offsets] :
           llvm::zip(block.slices, getVectors(fetch.getOffset(), block, varying)))
        varying[fetch].push_back(gather(context, fetch, offsets, countInBoundsLanes(block, slice)));
      return;
    }
    const auto operands = llvm::map_to_vector<3>(
        op.getOperands(), [&](Value operand) { return getVectors(operand, block, varying); });
    for (size_t slice = 0; slice < block.slices.size(); ++slice) {
      Operation* copy = builder.clone(op);
      for (OpOperand& use : copy->getOpOperands()) use.set(operands[use.getOperandNumber()][slice]);
      for (auto [scalar, vector] : llvm::zip(op.getResults(), copy->getResults())) {
        vector.setType(builder.getVectorType(scalar.getType()));
        varying[scalar].push_back(vector);
      }
    }
  }

  void evaluateInputs(tile::MapOp map, bool fused, const RegisterBlock& block, VectorMap& varying,
                      Value isNeeded = nullptr) {
    for (auto [argument, input] : llvm::zip(map.getBody()->getArguments(), map.getInputs())) {
      Operation* producer = input.getDefiningOp();
      if (fused == (producer && producer->hasAttr(kFused)))
        varying[argument] = evaluate(input, block, isNeeded);
    }
  }

  /// Builds an i1 that is true if any element of `block` satisfies all guards of `map`. Returns
  /// null if there is no guard to apply.
  Value buildGuardCondition(tile::MapOp map, const RegisterBlock& block) {
    SmallVector<Value> conditions;
    for (auto select : map.getOps<arith::SelectOp>())
      if (select->hasAttr(kGuard)) conditions.push_back(select.getCondition());
    if (conditions.empty() || !matmulBlockColumns || !lanesAlongRows) return nullptr;

    VectorMap varying;
    evaluateInputs(map, /*fused=*/false, block, varying);
    for (Operation* op : collectBackwardSlice(conditions, map.getBody()))
      vectorizeOp(*op, block, varying);
    Vectors passes = getVectors(conditions.pop_back_val(), block, varying);
    for (Value condition : conditions)
      for (auto [combined, current] : llvm::zip(passes, getVectors(condition, block, varying)))
        combined = builder(combined) & builder(current);
    return builder.isAnyBitSet(passes);
  }

  Vectors evaluateMap(tile::MapOp map, const RegisterBlock& block) {
    // Evaluate the matmuls first, while no other value occupies a register.
    VectorMap fused;
    evaluateInputs(map, /*fused=*/true, block, fused, buildGuardCondition(map, block));

    // Evaluate the other ops kMapVectorCount vectors at a time, in the remaining registers.
    Vectors results;
    RegisterBlock chunk = block;
    for (size_t first = 0; first < block.slices.size(); first += kMapVectorCount) {
      const auto getChunk = [&](const auto& elements) {
        return ArrayRef(elements).drop_front(first).take_front(kMapVectorCount);
      };
      chunk.slices.assign(getChunk(block.slices));
      VectorMap varying;
      for (const auto& [argument, vectors] : fused) varying[argument].assign(getChunk(vectors));
      evaluateInputs(map, /*fused=*/false, chunk, varying);
      for (Operation& op : map.getBody()->without_terminator()) vectorizeOp(op, chunk, varying);
      results.append(getVectors(map.getBody()->getTerminator()->getOperand(0), chunk, varying));
    }
    return results;
  }

  Value buildIdentity(Operation* reduction) {
    return buildConstant(builder, builder.getVectorType(tile::elementOf(root)),
                         isa<tile::RowMaxOp>(reduction) ? -INFINITY : 0);
  }

  Value combine(Operation* op, Value a, Value b) {
    return isa<tile::RowMaxOp>(op) ? buildMax(builder, a, b) : arith::AddFOp::create(builder, a, b);
  }

  /// Passes a computed block to `target` and the sinks. Returns the updated partial reductions.
  Vectors consumeBlock(const RegisterBlock& block, const Vectors& vectors, Vectors partials) {
    const auto store = [&](const Buffer& destination) {
      const Matrix start = context.scratch.getSubmatrix(destination, block.row, block.column);
      for (auto [slice, vector] : llvm::zip(block.slices, vectors))
        builder.write(builder.getSubmatrix(start, slice.row, slice.column),
                      builder.convert(vector, start.element));
    };
    if (target) store(target);
    llvm::for_each(bf16Buffers, store);
    for (const Buffer& pairs : columnPairs) storePairs(pairs, block, vectors);
    for (auto [reductionIndex, reduction] : llvm::enumerate(reductions))
      for (auto [index, slice] : llvm::enumerate(block.slices)) {
        Value& partial = partials[reductionIndex * height + index % height];
        partial = combine(reduction,
                          builder.keepLanes(vectors[index], slice.count, buildIdentity(reduction)),
                          partial);
      }
    return partials;
  }

  void storePairs(const Buffer& pairs, const RegisterBlock& block, const Vectors& vectors) {
    const Matrix start = context.scratch.getSubmatrix(pairs, block.row, block.column / 2);
    const auto truncateToBf16 = [&](size_t index) {
      if (index >= vectors.size())
        return buildConstant(builder, builder.getVectorType(builder.getI16Type()), 0);
      return builder.convert(vectors[index], builder.getBF16Type());
    };
    for (auto [index, slice] : llvm::enumerate(block.slices)) {
      if (slice.column % 2) continue;
      Value low = truncateToBf16(index), high = truncateToBf16(index + height);
      builder.write(builder.getSubmatrix(start, slice.row, slice.column / 2),
                    builder.packPairs(low, high));
    }
  }

  void storePartials(IntValue row, const Vectors& partials) {
    for (auto [reductionIndex, reduction] : llvm::enumerate(reductions)) {
      const Matrix start =
          context.scratch.getSubmatrix(context.partials[reduction], row, builder.i64(0));
      for (int64_t y = 0; y < height; ++y) {
        Value partial = partials[reductionIndex * height + y];
        for (int64_t distance = builder.laneCount / 2; !lanesAlongRows && distance > 0;
             distance /= 2)
          partial = combine(reduction, partial,
                            builder.shuffle(partial, partial, builder.laneCount,
                                            [&](int64_t lane) { return lane ^ distance; }));
        builder.write(builder.getSubmatrix(start, lanesAlongRows ? y * builder.laneCount : y, 0),
                      partial);
      }
    }
  }

  LoweringContext& context;
  VectorEmitter& builder;
  Value root;
  Buffer target;
  int64_t rowCount;
  int64_t columnCount;
  bool lanesAlongRows;
  int64_t panelHeight; ///< Rows per register block.
  int64_t height;      ///< Vectors in one column of a block.
  int64_t matmulBlockColumns = 0;
  llvm::MapVector<Operation*, MatmulMicrokernel> microkernels;
  SmallVector<Operation*> reductions;
  DenseMap<Value, Buffer> sources;
  SmallVector<Buffer, 1> columnPairs;
  SmallVector<Buffer, 1> bf16Buffers;
  SmallVector<Buffer, 2> nextTiles;
};

} // namespace

bool isSink(Operation* user, Value tile) {
  return isa<tile::RowMaxOp, tile::RowSumOp, tile::TruncFOp>(user) && user->getOperand(0) == tile;
}

Value lowerAny(LoweringContext& context, tile::AnyOp any) {
  return LoopNest(context, any.getValue(), {}, {}, any).buildAnyReduction();
}

void buildLoopNest(LoweringContext& context, Value tile, const Buffer& target, Operation* user,
                   ArrayRef<Operation*> sinks) {
  LoopNest(context, tile, target, sinks, user).run();
}

} // namespace attnc::cpu
