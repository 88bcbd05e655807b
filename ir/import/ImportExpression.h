#pragma once

#include "ir/expression/Definitions.h"
#include "ir/import/ExpressionAnalysis.h"
#include "ir/import/ProgramBuilder.h"

#include <map>

namespace attnc {

/// Imports the subexpressions of one expression into scalar regions. A subexpression that varies
/// along fewer axes than its region is hoisted into a separate tensor, so `doc[b, i]` is loaded
/// once per row, and its gradient is a row reduction.
class ExpressionImporter {
public:
  /// `capturedTensors` corresponds to `Variant::tables`, and `scores` is the value of `s`.
  ExpressionImporter(ProgramBuilder& builder, const Program& program,
                     mlir::ValueRange capturedTensors, mlir::Value scores)
      : builder(builder), definitions(program), capturedTensors(capturedTensors), scores(scores) {}

  /// Inserts into the body of a map or mask over all the axes of the scores.
  mlir::Value import(const Expression& expression) { return importSubexpression(expression, 2); }

private:
  const ExpressionInfo& getInfo(const Expression& use);
  /// `tileDimCount` is the number of axes among i and j that the region has.
  mlir::Value importSubexpression(const Expression& use, int tileDimCount);
  mlir::Value buildOperation(const Expression& expression, int tileDimCount);
  mlir::Value buildIntegerOp(const Expression& expression, int tileDimCount);
  mlir::Value buildFloatOp(const Expression& expression, int tileDimCount);
  mlir::Value buildConversion(const Expression& expression, int tileDimCount);
  mlir::Value buildFloorDivision(const Expression& expression, mlir::Value a, mlir::Value b);
  mlir::Value getOrBuildTensor(const Expression& expression);
  mlir::Value buildGather(const Expression& element);

  template <typename Op, typename... Arguments> mlir::Value createExact(Arguments... arguments);
  mlir::Value castToWidth(mlir::Value integer, unsigned bits);
  mlir::Value buildConstantLike(mlir::Value integer, int64_t value);

  ProgramBuilder& builder;
  ExpressionDefinitions definitions;
  llvm::SmallVector<mlir::Value> capturedTensors;
  mlir::Value scores;
  // Caches, keyed by `Expression::id`.
  std::map<int, ExpressionInfo> infoById;
  std::map<int, mlir::Value> tensors;
  std::map<std::pair<mlir::Block*, int>, mlir::Value> scalars;
};

} // namespace attnc
