#pragma once

#include "machine/Warp.h"

namespace gpusim {

/// The operands of one warp's matrix product, unpacked: 16 rows of A, and up to 256 columns of B.
/// Lane l has g = l / 4 and t = l % 4.
class TensorCore {
public:
  static constexpr int rows = 16, maxDepth = 32, maxColumns = 256;

  /// Unpacks register `r` of A, which holds row g + 8 (r % 2) from k = p (4 (r / 2) + t), where p
  /// is the number of elements in a register.
  void loadFragmentA(Type type, int r, const uint32_t* lanes);
  /// Unpacks register `r` of mma.sync's B, which holds column g from k = p (4 r + t).
  void loadFragmentB(Type type, int r, const uint32_t* lanes);

  double& a(int row, int k) { return left[row][k]; }
  /// Even columns come before odd ones, to match the lanes of the accumulators.
  double& b(int column, int k) { return right[column / 8][k][column % 2][column % 8 / 2]; }

  /// Adds columns 8 j to 8 j + 7 of the product to the four registers in `from`. Register r holds
  /// row g + 8 (r / 2), column 2 t + r % 2. The sum is formed in double precision, and then, as
  /// on hardware, truncated rather than rounded.
  void multiply(int j, int depth, const float* const from[4], float* const to[4]) const;

private:
  using Quad = double __attribute__((vector_size(32)));
  double left[rows][maxDepth];
  alignas(Quad) double right[maxColumns / 8][maxDepth][2][4];
};

/// Unpacks `bytes` of matrix elements, a multiple of 16.
void unpackElements(Type type, const void* packed, int bytes, float* values);

} // namespace gpusim
