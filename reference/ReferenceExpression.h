// Interprets an expression for one score at a time, for the reference implementation.
#pragma once

#include "ir/expression/Parser.h"
#include "reference/ReferenceRows.h"

#include <functional>

namespace attnc::cli {

class ReferenceExpression {
public:
  /// With `roundToFloat32`, every float value is rounded to float32. `program` and `workload` must
  /// outlive this object.
  ReferenceExpression(const Program& program, const Programs& programs, const Workload& workload,
                      bool roundToFloat32);

  /// A bool result is returned as 0 or 1.
  double evaluate(const QueryRow& row, int64_t key, double score);

  /// Given the `gradient` of the last `evaluate` result, returns the gradient of `score`. Calls
  /// `accumulate(tensorIndex, elementIndex, gradient)` for the captured tensor elements it loaded.
  double backpropagate(double gradient,
                       const std::function<void(size_t, int64_t, double)>& accumulate);

private:
  struct Node {
    const Expression* expression = nullptr;
    int64_t integer = 0; ///< An integer or bool value, or the index of a loaded float element.
    double real = 0;
    double gradient = 0;
  };

  Node& getOperand(const Node& node, size_t operandIndex) {
    return nodes_[node.expression->operands[operandIndex].id - 1];
  }
  void loadTensorElement(Node& node);
  void evaluateOperation(Node& node);

  std::vector<Node> nodes_; ///< Indexed by id - 1, which is a topological order.
  std::vector<const HostTensor*> capturedTensors_;
  bool roundToFloat32_;
};

} // namespace attnc::cli
