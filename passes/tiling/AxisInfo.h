#pragma once

#include "ir/dialects/Attn.h"

namespace attnc {

/// The axis that indexes the partitions of a scatter's work.
inline constexpr char kPartitionAxis = 'p';

/// Classifies a program's axes. The axes of captured tensors and the matrix axes of contractions
/// are *tiled*: a tile covers a range of such an axis, usually the whole axis if its size is
/// *static*. A tile covers one index of any other axis.
class AxisInfo {
public:
  explicit AxisInfo(attn::ProgramOp program);

  /// Returns 0 if `axis` is dynamic, that is, its size is a launch parameter.
  int64_t getStaticSize(char axis) const;
  bool isTiled(char axis) const { return tiledAxes.contains(axis); }
  /// Return the tiled and the dynamic subset of `axes`, respectively.
  std::string filterTiledAxes(llvm::StringRef axes) const;
  std::string filterDynamicAxes(llvm::StringRef axes) const;
  /// Returns the row axis of `tensor`'s tiles, or 0 if it has no dynamic tiled axis.
  char getRowAxis(mlir::Value tensor) const;

private:
  mlir::DictionaryAttr staticSizes;
  llvm::SmallDenseSet<char> tiledAxes;
};

/// Returns the contractions and reductions that reach `tensor` through maps only.
llvm::SmallVector<mlir::Operation*> findSourceReductions(mlir::Value tensor);

} // namespace attnc
