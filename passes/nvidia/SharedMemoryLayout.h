#pragma once

#include "passes/utils/Builder.h"

#include <numeric>

namespace attnc {

/// The swizzled layout of a tile in shared memory, common to TMA, wgmma and ldmatrix. The tile is
/// split into column panels of `panelRowBytes` per row. In each panel, the 16-byte chunks of a row
/// are permuted by the row's address, so that eight rows of one column map to different banks:
///
///     swizzled = offset ^ ((offset / 128) % (panelRowBytes / 16) * 16)
///
/// A tile of one row is not swizzled.
struct SharedMemoryLayout {
  static constexpr int kAlignment = 1024; ///< The period of the swizzle pattern, in bytes.

  explicit SharedMemoryLayout(mlir::RankedTensorType tile)
      : rows(tile.getDimSize(0)), elementBytes(tile.getElementTypeBitWidth() / 8),
        rowBytes(tile.getDimSize(1) * elementBytes),
        panelRowBytes(rows == 1 ? rowBytes : std::gcd(rowBytes, 128)) {}

  int getSwizzleBytes() const { return rows == 1 ? 0 : panelRowBytes; }
  int getPanelCount() const { return rowBytes / panelRowBytes; }
  int getPanelBytes() const { return rows * panelRowBytes; }
  int getTileBytes() const { return rows * rowBytes; }
  int getStageBytes() const { return llvm::alignTo(getTileBytes(), kAlignment); }

  /// Returns the swizzled offset of a byte in the first panel.
  IntValue getSwizzledOffset(IntValue row, IntValue byte) const {
    const IntValue offset = row * panelRowBytes + byte;
    return offset ^ (offset / 128 % (panelRowBytes / 16) * 16);
  }

  /// Advances `swizzledOffset` by `rowDelta`, a multiple of 8, and by `byteDelta`, which must have
  /// no bit in common with its byte column. A lane thus swizzles once, and its accesses differ by
  /// constants.
  IntValue advanceOffset(IntValue swizzledOffset, IntValue rowDelta, IntValue byteDelta) const {
    return (swizzledOffset ^ (byteDelta % panelRowBytes)) +
           (rowDelta * panelRowBytes + byteDelta / panelRowBytes * getPanelBytes());
  }

  int rows;
  int elementBytes;
  int rowBytes;
  int panelRowBytes;
};

} // namespace attnc
