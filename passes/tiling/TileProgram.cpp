// Turns an `attn.program` into a `tile.kernel` for each group of its outputs.
//
// A work tile is one tile of those outputs. Every tensor is computed on demand, one tile at a time,
// and is hoisted out of each loop whose axis it lacks. A static axis fits in one tile unless it
// exceeds the head dim tile size; a reduction over any other axis becomes a loop. A softmax needs
// its row maxima and row sums before its first tile, so it adds two loops:
//
//     rowMax = max over tiles of x
//     rowSum = sum over tiles of exp(x - rowMax)
//     p      = exp(x - rowMax) / rowSum

#include "passes/tiling/LoopNestBuilder.h"
#include "passes/tiling/ZeroAnalysis.h"
#include "passes/utils/Passes.h"
#include "passes/utils/PhiloxWord.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

using attn::getAxes;

/// Returns the tensor whose tiles form the kernel's grid.
Value getGridTensor(ArrayRef<attn::OutputOp> group) {
  for (attn::OutputOp output : group) {
    if (auto scatter = output.getValue().getDefiningOp<attn::ScatterAddOp>())
      return scatter.getValues();
    if (!output.getAccumulate()) return output.getValue();
  }
  return nullptr;
}

class Tiler {
public:
  Tiler(IrBuilder& builder, attn::ProgramOp program, ArrayRef<attn::OutputOp> group,
        const AxisInfo& axes, const Schedule& schedule)
      : builder(builder), axes(axes), schedule(schedule),
        arguments(builder, program, axes, schedule),
        gridAxes(axes.filterDynamicAxes(getAxes(getGridTensor(group)))),
        rowAxis(axes.getRowAxis(getGridTensor(group))),
        loopNest(builder, arguments, axes, schedule, rowAxis) {
    for (attn::OutputOp output : group)
      (output.getAccumulate() ? accumulatedOutputs : storedOutputs).push_back(output);
  }

  void run() {
    if (storedOutputs.empty()) return lowerScatter(accumulatedOutputs.front());
    std::string loopAxes = gridAxes;
    for (attn::OutputOp output : storedOutputs)
      loopAxes.insert(
          loopAxes.size() - !loopAxes.empty(),
          attn::without(loopNest.filterChunkedAxes(getAxes(output.getValue())), loopAxes));
    const bool isSerial =
        !accumulatedOutputs.empty() && schedule.dqReduction == DqReduction::Serial;
    loopNest.forEachWorkTile(loopAxes,
                             isSerial ? LoopNestBuilder::WorkDistribution::SerialRows
                                      : LoopNestBuilder::WorkDistribution::Parallel,
                             [&](LoopScope& workTile) { storeOutputs(workTile); });
  }

private:
  void storeOutputs(LoopScope& workTile) {
    for (attn::OutputOp output : storedOutputs) {
      Value tensor = output.getValue(), result = getOrBuildTile(tensor, workTile);
      // The runtime checks a CPU call's offsets and lengths before the launch.
      if (workTile.isValid && !output.getTemporary() && schedule.mmaKind != MmaKind::Vector)
        result = replaceWithNanUnless(workTile.isValid, result);
      const auto destination =
          loopNest.buildAccess({output, tensor}, tensor, workTile, /*isWrite=*/true);
      tile::StoreOp::create(builder, output.getLoc(), result, destination.view,
                            destination.indices);
    }
  }

  Value replaceWithNanUnless(Value condition, Value values) {
    Value nan = builder.real(tile::elementOf(values), NAN);
    return tile::buildMap(builder, values.getLoc(), values.getType(), values,
                          [&](ValueRange x) -> Value {
                            return arith::SelectOp::create(builder, condition, x[0], nan);
                          });
  }

  /// Score tiles are first reduced over the batch and head axes that the scatter indices lack, and
  /// along each diagonal if the indices are constant on it. Packed sequences have no common tile
  /// grid, so each gets its own work tiles.
  void lowerScatter(attn::OutputOp output) {
    auto op = output.getValue().getDefiningOp<attn::ScatterAddOp>();
    const bool isPartitioned = getAxes(op).size() > 1;
    Value terms = op.getValues();
    std::string loopAxes = gridAxes, reducedAxes;
    if (axes.filterTiledAxes(loopAxes).size() == 2) {
      if (auto reduce = terms.getDefiningOp<attn::ReduceOp>()) terms = reduce.getValue();
      if (arguments.getPackedAxis(getAxes(terms)))
        loopAxes = axes.filterDynamicAxes(getAxes(terms));
      reducedAxes = attn::without(getAxes(terms), loopAxes);
    }
    auto forEachWorkTile = [&](StringRef parallelAxes, function_ref<void(LoopScope&)> body) {
      loopNest.forEachWorkTile(parallelAxes,
                               isPartitioned ? LoopNestBuilder::WorkDistribution::Partitioned
                                             : LoopNestBuilder::WorkDistribution::Parallel,
                               body);
    };
    auto emitScatter = [&](Value values, LoopScope& scope) {
      Value base =
          arguments.getSliceAddress({output, op}, loopNest.getStart(kPartitionAxis, scope));
      tile::ScatterAddOp::create(builder, op.getLoc(), values, base,
                                 getOrBuildTile(op.getPlaces(), scope), !isPartitioned);
    };

    if (op.getDiagonal())
      return forEachWorkTile(attn::without(loopAxes, "ij") + kDiagonal, [&](LoopScope& workTile) {
        auto buildIteration = [&](LoopScope& scope, ValueRange accumulators) {
          return SmallVector<Value>{buildAdd(accumulators[0], getOrBuildTile(terms, scope))};
        };
        emitScatter(loopNest.buildLoop(reducedAxes + kDiagonal, buildZeroTile(terms, workTile),
                                       isZeroWhereMasked(terms), workTile, buildIteration)[0],
                    workTile);
      });
    if (axes.filterTiledAxes(loopAxes).size() < 2 || !reducedAxes.empty())
      return forEachWorkTile(loopAxes, [&](LoopScope& workTile) {
        emitScatter(getOrBuildTile(op.getValues(), workTile), workTile);
      });
    forEachWorkTile(StringRef(loopAxes).drop_back(), [&](LoopScope& workTile) {
      loopNest.buildLoop(StringRef(loopAxes).take_back(), {}, isZeroWhereMasked(terms), workTile,
                         [&](LoopScope& scope, ValueRange) {
                           emitScatter(getOrBuildTile(terms, scope), scope);
                           return SmallVector<Value>{};
                         });
    });
  }

  Value buildZeroTile(Value tensor, const LoopScope& scope) {
    return tile::SplatOp::create(builder, tensor.getLoc(), loopNest.getTileType(tensor, scope),
                                 builder.real(attn::elementOf(tensor), 0));
  }

  Value buildAdd(Value accumulator, Value term) {
    return tile::buildMap(
        builder, accumulator.getLoc(), accumulator.getType(), {accumulator, term},
        [&](ValueRange x) -> Value { return arith::AddFOp::create(builder, x[0], x[1]); });
  }

  //===--- Tiles on demand ---===//

  Value getOrBuildTile(Value tensor, LoopScope& scope) {
    if (Value cached = scope.tiles.lookup(tensor)) return cached;
    if (scope.outer && getAxes(tensor).find_first_of(scope.axes) == StringRef::npos) {
      OpBuilder::InsertionGuard guard(builder);
      builder.setInsertionPoint(scope.loop);
      return getOrBuildTile(tensor, *scope.outer);
    }
    Value result =
        llvm::TypeSwitch<Operation*, Value>(tensor.getDefiningOp())
            .Case<attn::InputOp, attn::MapOp, attn::MaskOp, attn::GatherOp, attn::RandomOp,
                  attn::SoftmaxOp, attn::SoftmaxFromStatisticsOp, attn::LogSumExpOp>(
                [&](auto op) { return lower(op, scope); })
            .Case([&](attn::StatisticsOp op) {
              return tensor == op.getTop() ? getOrBuildStatistics(op.getSoftmax(), scope).rowMax
                                           : buildLog2RowSum(op, scope);
            })
            .Default([&](Operation* op) { return lowerReduction(op, scope); });
    return scope.tiles[tensor] = result;
  }

  SmallVector<Value> getOrBuildTiles(ValueRange tensors, LoopScope& scope) {
    return llvm::map_to_vector(tensors,
                               [&](Value tensor) { return getOrBuildTile(tensor, scope); });
  }

  Value lower(attn::InputOp input, LoopScope& scope) {
    for (attn::OutputOp output : storedOutputs)
      if (input.getTemporary() && output.getKey() == input.getKey())
        return getOrBuildTile(output.getValue(), scope);
    const auto access = loopNest.buildAccess({input, input}, input, scope, /*isWrite=*/false);
    return tile::LoadOp::create(builder, input.getLoc(), loopNest.getTileType(input, scope),
                                access.view, access.indices, access.pages, access.firstRow);
  }

  Value lower(attn::GatherOp gather, LoopScope& scope) {
    auto captured = gather.getTable().getDefiningOp<attn::InputOp>();
    Value base = arguments.getI64Parameter(captured.getKey());
    return tile::buildMap(builder, gather.getLoc(), loopNest.getTileType(gather, scope),
                          getOrBuildTile(gather.getOffsets(), scope), [&](ValueRange x) -> Value {
                            return tile::LoadScalarOp::create(builder, attn::elementOf(gather),
                                                              base, x[0], captured.getStored());
                          });
  }

  Value lower(attn::MapOp map, LoopScope& scope) {
    auto tiled = tile::MapOp::create(builder, map.getLoc(), loopNest.getTileType(map, scope),
                                     getOrBuildTiles(map.getInputs(), scope));
    return copyRegion(map, tiled, scope);
  }

  Value lower(attn::MaskOp mask, LoopScope& scope) {
    Value logits = getOrBuildTile(mask.getValue(), scope);
    auto tiled = tile::MaskOp::create(builder, mask.getLoc(), logits,
                                      getOrBuildTiles(mask.getInputs(), scope), mask.getImplied());
    return copyRegion(mask, tiled, scope);
  }

  Value copyRegion(Operation* sourceOp, Operation* targetOp, LoopScope& scope) {
    OpBuilder::InsertionGuard guard(builder);
    IRMapping& scalars = arguments.scalars;
    Block& source = sourceOp->getRegion(0).front();
    Block* block = builder.createBlock(&targetOp->getRegion(0));
    for (Value element : source.getArguments())
      scalars.map(element, block->addArgument(element.getType(), element.getLoc()));
    for (Operation& op : source.without_terminator()) {
      if (auto index = dyn_cast<attn::IndexOp>(op))
        scalars.map(index.getResult(), Value(loopNest.getElementIndex(
                                           index.getAxis()[0], sourceOp->getResult(0), scope)));
      else if (auto length = dyn_cast<attn::LengthOp>(op))
        scalars.map(length.getResult(), Value(loopNest.getLength(length.getAxis()[0], scope)));
      else
        builder.clone(op, scalars);
    }
    tile::YieldOp::create(builder, scalars.lookup(source.getTerminator()->getOperand(0)));
    return targetOp->getResult(0);
  }

  Value lower(attn::RandomOp random, LoopScope& scope) {
    const StringRef randomAxes = getAxes(random);
    SmallVector<Value> stream;
    {
      OpBuilder::InsertionGuard guard(builder);
      if (scope.outer && axes.isTiled(scope.axes.front())) builder.setInsertionPoint(scope.loop);
      IntValue head = builder.i32(0);
      for (char axis : randomAxes.drop_front().drop_back(2))
        head = head * arguments.getSize(axis) + loopNest.getStart(axis, scope);
      auto splitIntoWords = [&](Value value64) -> philox::Pair<PhiloxWord> {
        const IntValue bits = builder(arguments.scalars.lookup(value64));
        return {{{bits.toI32()}, {(bits / (int64_t{1} << 32)).toI32()}}};
      };
      for (PhiloxWord word : philox::createHeadStream<PhiloxWord>(
               splitIntoWords(random.getSeed()), splitIntoWords(random.getOffset()),
               {loopNest.getStart(randomAxes.front(), scope)}, {head}))
        stream.push_back(word.bits);
    }
    const auto [rows, columns] = loopNest.getOrientation(random);
    return tile::RandomOp::create(builder, random.getLoc(), loopNest.getTileType(random, scope),
                                  loopNest.getStart(rows, scope), loopNest.getStart(columns, scope),
                                  stream, rows == randomAxes.back());
  }

  //===--- Reductions ---===//

  std::string getReductionLoopAxes(Operation* reduction) {
    const std::string reducedAxes = attn::getReductionAxes(reduction);
    return attn::without(axes.filterDynamicAxes(reducedAxes), gridAxes) +
           loopNest.filterChunkedAxes(reducedAxes);
  }

  /// Output reductions over the same axes share one loop, and the tiles computed in it.
  Value lowerReduction(Operation* reduction, LoopScope& outer) {
    const std::string loopAxes = getReductionLoopAxes(reduction);
    if (loopAxes.empty()) return accumulateTerm(reduction, nullptr, outer);

    SmallVector<Operation*> reductions;
    for (attn::OutputOp output : storedOutputs)
      llvm::copy_if(findSourceReductions(output.getValue()), std::back_inserter(reductions),
                    [&](Operation* other) { return getReductionLoopAxes(other) == loopAxes; });
    if (!llvm::is_contained(reductions, reduction)) reductions = {reduction};
    const auto fusedOutputs =
        llvm::filter_to_vector(accumulatedOutputs, [&](attn::OutputOp output) {
          return attn::without(axes.filterDynamicAxes(getAxes(output.getValue())), gridAxes) ==
                 loopAxes;
        });

    bool isSkippable = llvm::all_of(
        fusedOutputs, [](attn::OutputOp output) { return isZeroWhereMasked(output.getValue()); });
    SmallVector<Value> zeros;
    for (Operation* reductionOp : reductions) {
      zeros.push_back(buildZeroTile(reductionOp->getResult(0), outer));
      isSkippable &= isZeroWhereMasked(reductionOp->getResult(0));
    }
    auto buildIteration = [&](LoopScope& scope, ValueRange accumulators) {
      SmallVector<Value> next;
      for (auto [reductionOp, accumulator] : llvm::zip(reductions, accumulators))
        next.push_back(accumulateTerm(reductionOp, accumulator, scope));
      for (attn::OutputOp output : fusedOutputs) {
        Value tensor = output.getValue(), partial = getOrBuildTile(tensor, scope);
        const auto destination =
            loopNest.buildAccess({output, tensor}, tensor, scope, /*isWrite=*/true);
        tile::AccumulateOp::create(builder, output.getLoc(), partial, destination.view,
                                   destination.indices,
                                   schedule.dqReduction == DqReduction::Atomic);
      }
      return next;
    };
    ValueRange results = loopNest.buildLoop(loopAxes, zeros, isSkippable, outer, buildIteration);
    for (auto [reductionOp, result] : llvm::zip(reductions, results))
      outer.tiles[reductionOp->getResult(0)] = result;
    return outer.tiles[reduction->getResult(0)];
  }

  /// Adds the current tiles' term of `reduction` (a contraction or a reduce op) to `accumulator`,
  /// which may be null.
  Value accumulateTerm(Operation* reduction, Value accumulator, LoopScope& scope) {
    Value result = reduction->getResult(0);
    const Location location = reduction->getLoc();
    const char reducedAxis = axes.filterTiledAxes(attn::getReductionAxes(reduction))[0];
    if (auto reduce = dyn_cast<attn::ReduceOp>(reduction)) {
      Value term = getOrBuildTile(reduce.getValue(), scope);
      if (!accumulator) accumulator = buildZeroTile(result, scope);
      return reducedAxis ? tile::RowSumOp::create(builder, location, term, accumulator)
                         : buildAdd(accumulator, term);
    }

    Value left = reduction->getOperand(0), right = reduction->getOperand(1);
    if (!getAxes(left).contains(loopNest.getOrientation(result)[0])) std::swap(left, right);
    Value lhs = getOrBuildTile(left, scope), rhs = getOrBuildTile(right, scope);
    auto truncateToMatch = [&](Value& operand, Value other) {
      Type element = tile::elementOf(other);
      if (tile::elementOf(operand).getIntOrFloatBitWidth() > element.getIntOrFloatBitWidth())
        operand = tile::TruncFOp::create(builder, operand.getLoc(),
                                         tile::typeOf(operand).clone(element), operand);
    };
    truncateToMatch(lhs, rhs);
    truncateToMatch(rhs, lhs);
    return tile::DotOp::create(builder, location, loopNest.getTileType(result, scope), lhs, rhs,
                               accumulator, loopNest.getOrientation(right)[1] == reducedAxis,
                               loopNest.getOrientation(left)[0] == reducedAxis);
  }

  //===--- Softmax ---===//

  struct Statistics {
    Value rowMax, rowSum; ///< The saved statistics, including the sink.
    Value shift, divisor; ///< p = exp(x - shift) / divisor
  };

  /// Masks the logits past the end of one of `tensor`'s axes.
  Value maskTail(Value logits, char axis, Value tensor, LoopScope& scope) {
    auto mask = tile::MaskOp::create(builder, builder.named("masked"), logits, ValueRange{});
    OpBuilder::InsertionGuard guard(builder);
    builder.createBlock(&mask.getRegion());
    tile::YieldOp::create(builder, loopNest.getElementIndex(axis, tensor, scope) <
                                       loopNest.getLength(axis, scope));
    return mask;
  }

  Value getMaskedLogits(Value tensor, LoopScope& scope) {
    return maskTail(getOrBuildTile(tensor, scope), getAxes(tensor).back(), tensor, scope);
  }

  Value buildExp(attn::SoftmaxOp softmax, Value rowMax, LoopScope& scope) {
    return tile::ExpOp::create(builder, softmax.getLoc(),
                               getMaskedLogits(softmax.getValue(), scope), rowMax,
                               softmax.getLog2BaseAttr());
  }

  Statistics getOrBuildStatistics(Value weights, LoopScope& outer) {
    if (statistics.contains(weights)) return statistics[weights];
    auto softmax = weights.getDefiningOp<attn::SoftmaxOp>();
    auto computeType = cast<FloatType>(attn::elementOf(softmax));
    auto buildRowReduction = [&](StringRef name, Value identity, auto combine) {
      Value initial =
          tile::SplatOp::create(builder, builder.named(name),
                                RankedTensorType::get({schedule.blockM, 1}, computeType), identity);
      return loopNest.buildLoop(getAxes(softmax).take_back(), initial, true, outer,
                                [&](LoopScope& scope, ValueRange accumulators) {
                                  return SmallVector<Value>{
                                      combine(builder.named(name), scope, accumulators[0])};
                                })[0];
    };
    // No finite logit is below this initial value, and unlike -inf it can be subtracted from -inf.
    Value lowest = arith::ConstantFloatOp::create(
        builder, computeType,
        APFloat::getLargest(computeType.getFloatSemantics(), /*Negative=*/true));
    Value rowMax = buildRowReduction(
        "row_max", lowest, [&](Location name, LoopScope& scope, Value runningMax) {
          return tile::RowMaxOp::create(builder, name, getMaskedLogits(softmax.getValue(), scope),
                                        runningMax);
        });
    Value rowSum =
        buildRowReduction("row_sum", builder.real(computeType, 0),
                          [&](Location name, LoopScope& scope, Value accumulator) {
                            return tile::RowSumOp::create(
                                builder, name, buildExp(softmax, rowMax, scope), accumulator);
                          });
    if (!softmax.getSink()) return statistics[weights] = {rowMax, rowSum, rowMax, rowSum};
    return statistics[weights] = addSink(softmax, rowMax, rowSum, outer);
  }

  /// Adds the sink after the loops, leaving them unchanged. If the sink is far larger than every
  /// logit, the divisor overflows to infinity and the weights are 0, which is correct.
  Statistics addSink(attn::SoftmaxOp softmax, Value rowMax, Value rowSum, LoopScope& scope) {
    Value sink = getOrBuildTile(softmax.getSink(), scope);
    Value log2Base = builder.real(tile::elementOf(rowMax), softmax.getLog2Base().convertToDouble());
    auto mapRows = [&](StringRef name, ValueRange operands, function_ref<Value(ValueRange)> body) {
      return tile::buildMap(builder, builder.named(name), rowMax.getType(), operands, body);
    };
    // A row outside every sequence has no sink either.
    if (arguments.getPackedAxis(getAxes(softmax)) == rowAxis)
      sink = maskTail(mapRows("sink", sink, [](ValueRange x) { return x[0]; }), rowAxis, softmax,
                      scope);
    auto buildScalarExp = [&](Value x, Value shift) -> Value {
      return math::Exp2Op::create(
          builder,
          arith::MulFOp::create(builder, arith::SubFOp::create(builder, x, shift), log2Base));
    };
    Value divisor = mapRows("divisor", {rowSum, sink, rowMax}, [&](ValueRange x) -> Value {
      return arith::AddFOp::create(builder, x[0], buildScalarExp(x[1], x[2]));
    });
    Value maxWithSink = mapRows("row_max", {rowMax, sink}, [&](ValueRange x) -> Value {
      return arith::MaxNumFOp::create(builder, x[0], x[1]);
    });
    Value sumWithSink =
        mapRows("row_sum", {rowSum, rowMax, sink, maxWithSink}, [&](ValueRange x) -> Value {
          Value rescaleFactor = buildScalarExp(x[1], x[3]);
          return math::FmaOp::create(builder, x[0], rescaleFactor, buildScalarExp(x[2], x[3]));
        });
    return {maxWithSink, sumWithSink, rowMax, divisor};
  }

  Value lower(attn::SoftmaxOp softmax, LoopScope& scope) {
    Statistics rowStatistics;
    {
      OpBuilder::InsertionGuard guard(builder);
      builder.setInsertionPoint(scope.loop);
      rowStatistics = getOrBuildStatistics(softmax, *scope.outer);
    }
    return tile::NormalizeOp::create(builder, softmax.getLoc(),
                                     buildExp(softmax, rowStatistics.shift, scope),
                                     rowStatistics.divisor);
  }

  Value buildLog2RowSum(attn::StatisticsOp op, LoopScope& scope) {
    Value rowSum = getOrBuildStatistics(op.getSoftmax(), scope).rowSum;
    Value zero = builder.real(tile::elementOf(rowSum), 0),
          infinity = builder.real(zero.getType(), INFINITY);
    return tile::buildMap(
        builder, op.getLoc(), rowSum.getType(), rowSum, [&](ValueRange x) -> Value {
          Value isEmpty = arith::CmpFOp::create(builder, arith::CmpFPredicate::OEQ, x[0], zero);
          return arith::SelectOp::create(builder, isEmpty, infinity,
                                         math::Log2Op::create(builder, x[0]));
        });
  }

  Value lower(attn::LogSumExpOp op, LoopScope& scope) {
    const Statistics rowStatistics = getOrBuildStatistics(op.getSoftmax(), scope);
    Value rowMax = rowStatistics.rowMax, rowSum = rowStatistics.rowSum;
    const APFloat log2Base = op.getSoftmax().getDefiningOp<attn::SoftmaxOp>().getLog2Base();
    Value ln2 = builder.real(tile::elementOf(rowMax), std::numbers::ln2);
    Value lnBase = builder.real(ln2.getType(), log2Base.convertToDouble() / std::numbers::log2e);
    return tile::buildMap(
        builder, op.getLoc(), rowMax.getType(), {rowMax, rowSum}, [&](ValueRange x) -> Value {
          Value lnRowSum = arith::MulFOp::create(builder, math::Log2Op::create(builder, x[1]), ln2);
          return math::FmaOp::create(builder, x[0], lnBase, lnRowSum);
        });
  }

  Value lower(attn::SoftmaxFromStatisticsOp weights, LoopScope& scope) {
    Value logits = getMaskedLogits(weights.getValue(), scope);
    // Out-of-bounds rows load zeros, so their weights are 1 and are multiplied only by zeros.
    // Nonzero logits there could make those weights infinite, which matters when reducing over
    // rows.
    const char queryAxis = getAxes(weights).drop_back().back();
    if (axes.isTiled(queryAxis) && (queryAxis != rowAxis || storedOutputs.empty()) &&
        !isZeroOutOfBounds(queryAxis, weights.getValue()))
      logits = maskTail(logits, queryAxis, weights, scope);
    Value rowMax = getOrBuildTile(weights.getTop(), scope),
          log2RowSum = getOrBuildTile(weights.getLogTotal(), scope);
    Value log2Base = builder.real(tile::elementOf(rowMax), weights.getLog2Base().convertToDouble());
    return tile::buildMap(builder, weights.getLoc(), logits.getType(), {logits, rowMax, log2RowSum},
                          [&](ValueRange x) -> Value {
                            Value shifted = arith::SubFOp::create(builder, x[0], x[1]);
                            Value negatedLog2RowSum = arith::NegFOp::create(builder, x[2]);
                            return math::Exp2Op::create(
                                builder,
                                math::FmaOp::create(builder, shifted, log2Base, negatedLog2RowSum));
                          });
  }

  IrBuilder& builder;
  const AxisInfo& axes;
  const Schedule& schedule;
  KernelArguments arguments;
  std::string gridAxes;
  char rowAxis;
  LoopNestBuilder loopNest;
  SmallVector<attn::OutputOp> storedOutputs, accumulatedOutputs;
  DenseMap<Value, Statistics> statistics;
};

LogicalResult verifyTileable(attn::ProgramOp program, const AxisInfo& axes) {
  for (Operation& op : *program.getBody()) {
    if (isa<attn::GradientOp, attn::CotangentOp, attn::SavedOp, attn::TangentOp,
            attn::SinkWeightOp>(op))
      return op.emitOpError("must be resolved before tiling");
    if (isa<attn::ContractOp>(op) && axes.filterTiledAxes(attn::getReductionAxes(&op)).size() != 1)
      return op.emitOpError("must reduce over exactly one tiled axis of its operands");
    if (isa<attn::SoftmaxOp>(op) && axes.getStaticSize(getAxes(op.getResult(0)).back()))
      return op.emitOpError("requires a dynamic last axis");
    for (Value result : op.getResults())
      if (isa<attn::TensorType>(result.getType()) &&
          axes.filterTiledAxes(getAxes(result)).size() > 2)
        return op.emitOpError("has more than two tiled axes");
  }
  return success();
}

} // namespace

LogicalResult tileProgram(ModuleOp module, const Schedule& schedule) {
  for (auto program : collect<attn::ProgramOp>(module)) {
    const AxisInfo axes(program);
    if (failed(verifyTileable(program, axes))) return failure();
    std::map<uint32_t, SmallVector<attn::OutputOp>> groups;
    for (auto output : program.getOps<attn::OutputOp>())
      groups[output.getKernel()].push_back(output);
    if (needsOffsetsCheck(program, schedule)) {
      IrBuilder builder(program);
      builder.createBlock(&tile::KernelOp::create(builder, "check_offsets").getRegion());
      KernelArguments arguments(builder, program, axes, schedule);
      RaggedIndexing(builder, arguments).emitOffsetsCheck(schedule.blockM);
    }
    for (auto& [kernelIndex, group] : groups) {
      std::string name = program.getProgramName().str();
      if (groups.size() > 1) name += "_" + std::to_string(kernelIndex);
      IrBuilder builder(program);
      builder.createBlock(&tile::KernelOp::create(builder, name).getRegion());
      Tiler(builder, program, group, axes, schedule).run();
    }
    program.erase();
  }
  simplify(module);
  return success();
}

} // namespace attnc
