#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

namespace attnc {

/// Loads the integer at element `offset` from the address `base`.
inline IntValue fetch(IrBuilder& builder, mlir::Value base, mlir::Value offset,
                      mlir::Type integerType) {
  return builder(tile::LoadScalarOp::create(builder, integerType, base, offset, integerType));
}

/// The address of a row of a paged `tile.load`: its page, and its row within that page.
struct PagedRow {
  IntValue page, row;
  IntValue isPageValid; ///< Whether the page table entry is in range. `page` is always clamped.
};

/// A row at or past `length` gets the indices of the last row.
inline PagedRow lookUpPagedRow(IrBuilder& builder, mlir::ValueRange viewSizes,
                               mlir::Value pageTable, IntValue length, IntValue row) {
  const int64_t pageSize = *mlir::getConstantIntValue(viewSizes[viewSizes.size() - 2]);
  const IntValue clampedRow = row.min(length - 1).max(0);
  const IntValue page = fetch(builder, pageTable, clampedRow / pageSize, builder.getI32Type());
  const IntValue clampedPage = page.min(builder(viewSizes.front()) - 1).max(0);
  return {clampedPage, clampedRow % pageSize, clampedPage.equals(page)};
}

} // namespace attnc
