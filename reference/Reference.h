// Unfused reference attention. It shares only the expression parser and dropout mask generation
// with the compiler and the runtime.
#pragma once

#include "reference/Workload.h"

namespace attnc::cli {

struct Accuracy {
  /// Relative error in the Frobenius norm. Infinite if an element is NaN in only one of the
  /// results.
  double error = 0;
  double tolerance = 0;
  int64_t checkedRowCount = 0; ///< Less than `rowCount` if checking all rows would be too slow.
  int64_t rowCount = 0;

  bool passed() const { return error <= tolerance; }
};

/// Compares `workload.out` with the float64 reference.
Accuracy checkAgainstReference(const Workload& workload);

/// Compares each of `workload.gradients` with the float64 reference. The row counts refer to the
/// query rows that contribute to the gradients.
std::vector<Accuracy> checkGradients(const Workload& workload);

/// Counts the FLOPs of both matmuls, for the scores that the causal and window masks keep.
double countForwardFlops(const Workload& workload);

} // namespace attnc::cli
