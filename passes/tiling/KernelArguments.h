#pragma once

#include "ir/dialects/Tile.h"
#include "ir/kernel/Schedule.h"
#include "passes/tiling/AxisInfo.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Paging.h"

#include "mlir/IR/IRMapping.h"

namespace attnc {

/// The axes along a tile's rows and columns. 0 stands for a dim of size 1.
using Orientation = std::array<char, 2>;

/// The memory of an input or an output.
struct Storage {
  template <typename Memory>
  Storage(Memory memory, mlir::Value tensor)
      : key(memory.getKey()), axes(attn::getAxes(tensor)), element(memory.getStored()),
        contiguous(memory.getContiguous()), aligned(memory.getAligned()),
        temporary(memory.getTemporary()) {}

  llvm::StringRef key, axes;
  mlir::Type element;
  bool contiguous, aligned, temporary;
};

/// Whether a kernel must check the offsets. On the CPU, the runtime does so before the launch.
bool needsOffsetsCheck(attn::ProgramOp program, const Schedule& schedule);

/// Builds a program's scalars, sizes and views from a kernel's launch parameters.
class KernelArguments {
public:
  /// Declares the scalars at the insertion point, which must be the start of a `tile.kernel`.
  KernelArguments(IrBuilder& builder, attn::ProgramOp program, const AxisInfo& axes,
                  const Schedule& schedule);

  IntValue getSize(char axis) const { return builder(sizes.lookup(axis)); }
  /// Returns the launch parameter `key`, which is an address or a stride.
  IntValue getI64Parameter(const llvm::Twine& key);
  /// Returns the address of slice `index` along the first axis of `temporary`.
  IntValue getSliceAddress(const Storage& temporary, IntValue index);

  /// The address of an i32 in the workspace that is not 0 if offsets are out of order. Null unless
  /// `needsOffsetsCheck`.
  mlir::Value getOffsetsFlagAddress() const { return offsetsFlagAddress; }

  llvm::ArrayRef<attn::RaggedOp> getRaggedAxes() const { return raggedOps; }
  /// Null if the axis is not ragged.
  attn::RaggedOp findRaggedOp(char axis) const;
  /// Null if every position of the axis is read.
  attn::SkipPrefixOp findSkipPrefix(char axis) const;
  /// Returns the axis in `tensorAxes` along which sequences are concatenated, or 0.
  char getPackedAxis(llvm::StringRef tensorAxes) const;

  /// Builds a view whose dims are the untiled axes, then the two tile axes. A packed view omits b.
  ///
  /// A view is bounds-checked only at the end of a dim. To clip `clippedAxis`, of size N, at any
  /// index, the view gets an extra dim with the same stride just before the two tile dims. Index n
  /// along the extra dim makes the tile dim cover [n - N, n).
  mlir::Value buildView(const Storage& storage, Orientation orientation, char clippedAxis = 0);
  /// Builds a view in which b indexes pages and the row dim has size `pageSize`.
  mlir::Value buildPagedView(const Storage& storage, Orientation orientation, int pageSize);

  /// Maps the program's scalars to the kernel's.
  mlir::IRMapping scalars;

private:
  struct MemoryLayout {
    mlir::Value base;
    llvm::SmallVector<mlir::Value> strides{};
  };

  mlir::Value createParameter(const llvm::Twine& key, mlir::Type type);
  void declareSizes(attn::ProgramOp program);
  void allocateTemporaries(attn::ProgramOp program);
  void insertBeforeGrid();

  IrBuilder& builder;
  const AxisInfo& axes;
  mlir::Block* kernel;
  mlir::Value offsetsFlagAddress;
  llvm::SmallVector<attn::RaggedOp, 2> raggedOps;
  llvm::SmallVector<attn::SkipPrefixOp, 1> skipPrefixOps;
  llvm::DenseMap<char, mlir::Value> sizes;
  llvm::StringMap<MemoryLayout> temporaries;
};

} // namespace attnc
