// Fuses a map into its only user, if that is a map of the same shape, so that the intermediate tile
// is never materialized.

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {

LogicalResult fuseMaps(ModuleOp module, const Schedule&) {
  for (auto producer : collect<tile::MapOp>(module)) {
    if (!producer->hasOneUse()) continue;
    OpOperand& use = *producer->use_begin();
    auto consumer = dyn_cast<tile::MapOp>(use.getOwner());
    if (!consumer || consumer->getBlock() != producer->getBlock() ||
        consumer.getType().getShape() != producer.getType().getShape())
      continue;

    const unsigned operandIndex = use.getOperandNumber();
    Block* body = consumer.getBody();
    SmallVector<Value> elements;
    for (Value input : producer.getInputs())
      elements.push_back(body->addArgument(tile::elementOf(input), input.getLoc()));
    consumer.getInputsMutable().append(producer.getInputs());
    auto builder = OpBuilder::atBlockBegin(body);
    body->getArgument(operandIndex)
        .replaceAllUsesWith(tile::inlineScalarRegion(builder, *producer.getBody(), elements));
    body->eraseArgument(operandIndex);
    consumer.getInputsMutable().erase(operandIndex);
    producer.erase();
  }
  simplify(module);
  return success();
}

} // namespace attnc
