#include "ir/import/ImportExpression.h"

#include "ir/import/ImportFloatOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attnc {
namespace {

using Kind = Expression::Op;
using arith::CmpFPredicate;
using arith::CmpIPredicate;

bool isTwo(Value floatValue) {
  auto constant = floatValue.getDefiningOp<arith::ConstantFloatOp>();
  return constant && constant.value().isExactlyValue(2);
}

int countTileDims(const ExpressionInfo& info) {
  return info.variesAlong('i') + info.variesAlong('j');
}
unsigned getBitWidth(const ExpressionInfo& info) { return info.fitsInInt32() ? 32 : 64; }

} // namespace

template <typename Op, typename... Arguments>
Value ExpressionImporter::createExact(Arguments... arguments) {
  Operation* op = Op::create(builder, arguments...);
  op->setAttr(attn::kExact, builder.getUnitAttr());
  return op->getResult(0);
}

Value ExpressionImporter::castToWidth(Value integer, unsigned bits) {
  const unsigned sourceBits = integer.getType().getIntOrFloatBitWidth();
  Type type = builder.getIntegerType(bits);
  if (sourceBits == bits) return integer;
  if (sourceBits > bits) return builder.createOrFold<arith::TruncIOp>(type, integer);
  if (sourceBits == 1) return arith::ExtUIOp::create(builder, type, integer);
  return builder.createOrFold<arith::ExtSIOp>(type, integer);
}

Value ExpressionImporter::buildConstantLike(Value integer, int64_t value) {
  return builder.buildInteger(value, integer.getType().getIntOrFloatBitWidth());
}

const ExpressionInfo& ExpressionImporter::getInfo(const Expression& use) {
  if (const auto cached = infoById.find(use.id); cached != infoById.end()) return cached->second;
  const Expression& expression = definitions.getDefinition(use);
  std::vector<ExpressionInfo> operands;
  operands.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) operands.push_back(getInfo(operand));
  return infoById.try_emplace(use.id, expression, builder.variant, operands).first->second;
}

Value ExpressionImporter::importSubexpression(const Expression& use, int tileDimCount) {
  Value& value = scalars[{builder.getBlock(), use.id}];
  if (value) return value;
  const Expression& expression = definitions.getDefinition(use);
  const ExpressionInfo& info = getInfo(expression);
  // Affine subexpressions are not hoisted: they are cheap, and yield closed-form loop bounds.
  const bool shouldHoist = countTileDims(info) < tileDimCount && !info.isAffine &&
                           (countTileDims(info) > 0 || info.readsCapturedTensor);
  if (!shouldHoist && expression.op != Kind::DataType)
    return value = buildOperation(expression, tileDimCount);
  value = builder.getInputElement(getOrBuildTensor(expression));
  if (expression.type != Expression::Type::Bool) return value;
  return value =
             arith::CmpIOp::create(builder, CmpIPredicate::ne, value, buildConstantLike(value, 0));
}

Value ExpressionImporter::getOrBuildTensor(const Expression& expression) {
  Value& tensor = tensors[expression.id];
  if (tensor) return tensor;
  if (expression.op == Kind::DataType) return tensor = buildGather(expression);
  const ExpressionInfo& info = getInfo(expression);
  return tensor = builder.buildMap("subexpression", info.axes, [&] {
    Value x = buildOperation(expression, countTileDims(info));
    return x.getType().isInteger(1) ? castToWidth(x, 32) : x;
  });
}

Value ExpressionImporter::buildGather(const Expression& element) {
  auto buildDimParameter = [&](StringRef property, size_t dim) {
    return builder.buildParameter("tensor" + Twine(element.integer) + "." + property + Twine(dim),
                                  builder.getI32Type());
  };
  SmallVector<Value> indices;
  for (const auto& [dim, index] : llvm::enumerate(element.operands)) {
    const ExpressionInfo& info = getInfo(index);
    indices.push_back(builder.buildMap("index", info.axes, [&] {
      Value indexValue = importSubexpression(index, countTileDims(info));
      Value size = castToWidth(buildDimParameter("size", dim), getBitWidth(info));
      if (info.minValue < 0) {
        Value zero = buildConstantLike(indexValue, 0);
        Value isNegative = arith::CmpIOp::create(builder, CmpIPredicate::slt, indexValue, zero);
        indexValue = arith::AddIOp::create(
            builder, indexValue, arith::SelectOp::create(builder, isNegative, size, zero));
        indexValue = arith::MaxSIOp::create(builder, indexValue, zero);
      }
      Value lastIndex = arith::SubIOp::create(builder, size, buildConstantLike(indexValue, 1));
      return castToWidth(arith::MinSIOp::create(builder, indexValue, lastIndex), 32);
    }));
  }

  const ExpressionInfo& info = getInfo(element);
  Value offsets = builder.buildMap("offset", info.axes, [&] {
    Value sum = builder.buildInteger(0);
    for (auto [dim, index] : llvm::enumerate(indices))
      sum = builder.createOrFold<arith::AddIOp>(
          arith::MulIOp::create(builder, builder.getInputElement(index),
                                buildDimParameter("stride", dim)),
          sum);
    return sum;
  });
  Value flatIndices = builder.buildMap("flat_index", info.axes, [&] {
    Value sum = builder.buildInteger(0);
    for (auto [dim, index] : llvm::enumerate(indices))
      sum = arith::AddIOp::create(
          builder, builder.getInputElement(index),
          arith::MulIOp::create(builder, sum, buildDimParameter("size", dim)));
    return sum;
  });
  return builder.buildGather(capturedTensors[element.integer], offsets, flatIndices,
                             countTileDims(info) == 2 && info.diagonalStride == 0 &&
                                 !builder.variant.packGqa);
}

Value ExpressionImporter::buildOperation(const Expression& expression, int tileDimCount) {
  switch (expression.op) {
  case Kind::Constant:
    if (expression.type == Expression::Type::Real) return builder.buildFloat(expression.real);
    if (expression.type == Expression::Type::Bool)
      return builder.buildInteger(-expression.integer, 1);
    return builder.buildInteger(expression.integer, getBitWidth(getInfo(expression)));
  case Kind::Score: return builder.getInputElement(scores);
  case Kind::Batch: return builder.buildIndex('b');
  case Kind::Head: return builder.buildHeadIndex();
  case Kind::Query: return builder.buildQueryIndex();
  case Kind::Key: return builder.buildIndex('j');
  case Kind::Queries: return builder.buildQueryLength();
  case Kind::Keys: return builder.buildKvLength();
  case Kind::Diagonal: {
    Value diagonalOffset = builder.buildDiagonalOffset();
    if (!diagonalOffset) diagonalOffset = builder.buildParameter("diagonal", builder.getI32Type());
    return arith::AddIOp::create(builder, builder.buildQueryIndex(), diagonalOffset);
  }
  case Kind::Convert: return buildConversion(expression, tileDimCount);
  default:
    if (expression.operands.back().type == Expression::Type::Real) {
      Value floatValue = buildFloatOp(expression, tileDimCount);
      if (getInfo(expression).readsScore && builder.allowsApproximateMath())
        floatValue.getDefiningOp()->removeAttr(attn::kExact);
      return floatValue;
    }
    Value result = buildIntegerOp(expression, tileDimCount);
    if (expression.type == Expression::Type::Bool) return result;
    return castToWidth(result, getBitWidth(getInfo(expression)));
  }
}

Value ExpressionImporter::buildConversion(const Expression& expression, int tileDimCount) {
  Value x = importSubexpression(expression.operands[0], tileDimCount);
  const bool isFromFloat = x.getType() == builder.computeType;
  if (isFromFloat && expression.type == Expression::Type::Real)
    return buildRoundToPrecision(builder, x, static_cast<int>(expression.integer));
  if (expression.type == Expression::Type::Bool)
    return isFromFloat ? createExact<arith::CmpFOp>(CmpFPredicate::UNE, x, builder.buildFloat(0))
                       : createExact<arith::CmpIOp>(CmpIPredicate::ne, x, buildConstantLike(x, 0));
  if (!isFromFloat) {
    if (x.getType().isInteger(1)) x = castToWidth(x, 32);
    if (expression.type == Expression::Type::IntValue) return x;
    return builder.createOrFold<arith::SIToFPOp>(builder.computeType, x);
  }
  // fptosi is undefined for NaN and out-of-range values, so replace them before the conversion.
  auto selectIf = [&](CmpFPredicate predicate, double limit, Value trueValue, Value falseValue) {
    Value condition = arith::CmpFOp::create(builder, predicate, x, builder.buildFloat(limit));
    return createExact<arith::SelectOp>(condition, trueValue, falseValue);
  };
  Value inRange = selectIf(CmpFPredicate::OLT, -0x1p63, builder.buildFloat(-0x1p63), x);
  inRange = selectIf(CmpFPredicate::OLT, 0x1p63, inRange, builder.buildFloat(0));
  Value truncated = arith::FPToSIOp::create(builder, builder.getI64Type(), inRange);
  return selectIf(CmpFPredicate::OGE, 0x1p63, buildConstantLike(truncated, INT64_MAX), truncated);
}

Value ExpressionImporter::buildFloatOp(const Expression& expression, int tileDimCount) {
  const auto& operands = expression.operands;
  auto importOperands = [&](const Expression& parent) {
    return llvm::map_to_vector<3>(parent.operands,
                                  [&](auto& x) { return importSubexpression(x, tileDimCount); });
  };
  for (int side = 0; expression.op == Kind::Add && side < 2; ++side) {
    if (operands[side].op != Kind::Multiply ||
        countTileDims(getInfo(operands[side])) < tileDimCount)
      continue;
    const auto multiplicands = importOperands(definitions.getDefinition(operands[side]));
    return createExact<math::FmaOp>(multiplicands[0], multiplicands[1],
                                    importSubexpression(operands[1 - side], tileDimCount));
  }

  const auto x = importOperands(expression);
  switch (expression.op) {
  case Kind::Negate: return createExact<arith::NegFOp>(x[0]);
  case Kind::Abs: return createExact<math::AbsFOp>(x[0]);
  case Kind::Add: return createExact<arith::AddFOp>(x[0], x[1]);
  case Kind::Subtract: return createExact<arith::SubFOp>(x[0], x[1]);
  case Kind::Multiply: return createExact<arith::MulFOp>(x[0], x[1]);
  case Kind::Divide: return createExact<arith::DivFOp>(x[0], x[1]);
  case Kind::Remainder: return buildFloorRemainder(builder, x[0], x[1]);
  case Kind::Min: return createExact<arith::MinimumFOp>(x[0], x[1]);
  case Kind::Max: return createExact<arith::MaximumFOp>(x[0], x[1]);
  case Kind::Less: return createExact<arith::CmpFOp>(CmpFPredicate::OLT, x[0], x[1]);
  case Kind::LessEqual: return createExact<arith::CmpFOp>(CmpFPredicate::OLE, x[0], x[1]);
  case Kind::Equal: return createExact<arith::CmpFOp>(CmpFPredicate::OEQ, x[0], x[1]);
  case Kind::NotEqual: return createExact<arith::CmpFOp>(CmpFPredicate::UNE, x[0], x[1]);
  case Kind::Select: return createExact<arith::SelectOp>(x[0], x[1], x[2]);
  case Kind::Floor: return createExact<math::FloorOp>(x[0]);
  case Kind::Sqrt: return createExact<math::SqrtOp>(x[0]);
  case Kind::Exp: return createExact<math::ExpOp>(x[0]);
  case Kind::Exp2: return createExact<math::Exp2Op>(x[0]);
  case Kind::Log: return createExact<math::LogOp>(x[0]);
  case Kind::Log2: return createExact<math::Log2Op>(x[0]);
  case Kind::Tanh: return createExact<math::TanhOp>(x[0]);
  case Kind::Sin: return createExact<math::SinOp>(x[0]);
  case Kind::Cos: return createExact<math::CosOp>(x[0]);
  default:
    if (isTwo(x[0])) return createExact<math::Exp2Op>(x[1]);
    if (isTwo(x[1])) return createExact<arith::MulFOp>(x[0], x[0]);
    return createExact<math::PowFOp>(x[0], x[1]);
  }
}

/// Computes in the narrowest type that holds the operands and the result. A Bool is i1.
Value ExpressionImporter::buildIntegerOp(const Expression& expression, int tileDimCount) {
  auto x = llvm::map_to_vector<3>(expression.operands, [&](auto& operand) {
    return importSubexpression(operand, tileDimCount);
  });
  const auto values = MutableArrayRef(x).drop_front(expression.op == Kind::Select);
  unsigned bits =
      expression.type == Expression::Type::IntValue ? getBitWidth(getInfo(expression)) : 1;
  for (Value value : values) bits = std::max(bits, value.getType().getIntOrFloatBitWidth());
  for (Value& value : values) value = castToWidth(value, bits);

  auto buildNegation = [&] { return createExact<arith::SubIOp>(buildConstantLike(x[0], 0), x[0]); };
  auto buildShiftAmount = [&] {
    return createExact<arith::MinSIOp>(
        createExact<arith::MaxSIOp>(x[1], buildConstantLike(x[1], 0)),
        buildConstantLike(x[1], bits - 1));
  };
  switch (expression.op) {
  case Kind::Negate: return buildNegation();
  case Kind::Abs: return createExact<arith::MaxSIOp>(x[0], buildNegation());
  case Kind::Add: return createExact<arith::AddIOp>(x[0], x[1]);
  case Kind::Subtract: return createExact<arith::SubIOp>(x[0], x[1]);
  case Kind::Multiply:
    if (expression.operands[0].op == Kind::Constant) std::swap(x[0], x[1]);
    return createExact<arith::MulIOp>(x[0], x[1]);
  case Kind::Divide:
  case Kind::Remainder: return buildFloorDivision(expression, x[0], x[1]);
  case Kind::Min: return createExact<arith::MinSIOp>(x[0], x[1]);
  case Kind::Max: return createExact<arith::MaxSIOp>(x[0], x[1]);
  case Kind::Less: return createExact<arith::CmpIOp>(CmpIPredicate::slt, x[0], x[1]);
  case Kind::LessEqual: return createExact<arith::CmpIOp>(CmpIPredicate::sle, x[0], x[1]);
  case Kind::Equal: return createExact<arith::CmpIOp>(CmpIPredicate::eq, x[0], x[1]);
  case Kind::NotEqual: return createExact<arith::CmpIOp>(CmpIPredicate::ne, x[0], x[1]);
  case Kind::Not: return createExact<arith::XOrIOp>(x[0], buildConstantLike(x[0], -1));
  case Kind::And: return createExact<arith::AndIOp>(x[0], x[1]);
  case Kind::Or: return createExact<arith::OrIOp>(x[0], x[1]);
  case Kind::Xor: return createExact<arith::XOrIOp>(x[0], x[1]);
  case Kind::ShiftLeft: return createExact<arith::ShLIOp>(x[0], buildShiftAmount());
  case Kind::ShiftRight: return createExact<arith::ShRSIOp>(x[0], buildShiftAmount());
  default: return createExact<arith::SelectOp>(x[0], x[1], x[2]);
  }
}

Value ExpressionImporter::buildFloorDivision(const Expression& expression, Value a, Value b) {
  const bool isRemainder = expression.op == Kind::Remainder;
  const ExpressionInfo &dividend = getInfo(expression.operands[0]),
                       &divisor = getInfo(expression.operands[1]);
  if (dividend.minValue >= 0 && divisor.minValue > 0)
    return isRemainder ? createExact<arith::RemUIOp>(a, b) : createExact<arith::DivUIOp>(a, b);

  Value zero = buildConstantLike(a, 0), one = buildConstantLike(a, 1);
  auto compare = [&](CmpIPredicate predicate, Value left, Value right) {
    return builder.createOrFold<arith::CmpIOp>(predicate, left, right);
  };
  auto select = [&](Value condition, Value trueValue, Value falseValue) {
    return builder.createOrFold<arith::SelectOp>(condition, trueValue, falseValue);
  };
  // The hardware traps on 0, and on -1 with the minimum dividend. Both cases divide by 1 instead.
  Value isZero = compare(CmpIPredicate::eq, b, zero),
        isMinusOne = compare(CmpIPredicate::eq, b, buildConstantLike(b, -1));
  b = select(isZero, one, select(isMinusOne, one, b));
  Value remainder = createExact<arith::RemSIOp>(a, b);
  Value roundedUp = createExact<arith::AndIOp>(
      compare(CmpIPredicate::ne, remainder, zero),
      compare(CmpIPredicate::slt, createExact<arith::XOrIOp>(remainder, b), zero));
  if (isRemainder) return createExact<arith::AddIOp>(remainder, select(roundedUp, b, zero));
  Value quotient =
      createExact<arith::SubIOp>(createExact<arith::DivSIOp>(a, b), select(roundedUp, one, zero));
  return select(isZero, zero, select(isMinusOne, createExact<arith::SubIOp>(zero, a), quotient));
}

} // namespace attnc
