#pragma once

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "llvm/Support/SaveAndRestore.h"

namespace attnc {

/// The mapping of tile elements to a thread's registers: the accumulator layout of both mma.sync
/// and wgmma. A warp owns strips of 16 rows, and in each 16x8 block lane 4g + t has the registers
///
///                 column 2t   column 2t + 1
///     row g           0             1
///     row g + 8       2             3
///
/// The blocks of a strip are consecutive. A row or column vector has only the elements that
/// broadcast to the thread's elements of a full tile. 16-bit values are packed in adjacent pairs.
struct FragmentLayout {
  FragmentLayout(mlir::RankedTensorType tile, int warpCount);

  int size() const { return rows * columns; }
  /// Conversions between a register `index` and a thread-local row and column.
  IntValue getRow(IntValue index) const;
  IntValue getColumn(IntValue index) const;
  IntValue getRegisterIndex(IntValue row, IntValue column) const;

  int rows;    ///< Distinct rows per thread.
  int columns; ///< Distinct columns per thread.
};

struct Instruction {
  std::string name;
  std::string text;
  llvm::StringRef writes = ""; ///< As for `nv.ptx`.
  bool pure = false;
};

/// Builds per-thread code, and tracks the registers of each tile.
class ThreadBuilder : public IrBuilder {
public:
  ThreadBuilder(nv::LaunchOp launch, const Schedule& schedule);

  FragmentLayout getFragmentLayout(mlir::Value tile) const {
    return {nv::getTileType(tile), warpCount};
  }
  /// Converts a thread-local row or column to a tile coordinate.
  IntValue getTileRow(const FragmentLayout& fragment, IntValue row);
  IntValue getTileColumn(const FragmentLayout& fragment, IntValue column);

  /// Rereads %laneid into `lane` for the lifetime of the result. Values derived from it then cannot
  /// be hoisted, and so do not occupy registers throughout a loop with high register pressure.
  [[nodiscard]] llvm::SaveAndRestore<IntValue> rematerializeLaneId();

  mlir::Value allocate(int size, mlir::Type element, const llvm::Twine& name);
  /// Allocates the registers of `tile`, and records them in `registersByValue`.
  mlir::Value allocateTile(mlir::Value tile);
  mlir::Value copyRegisters(mlir::Value array, const llvm::Twine& name);
  void assign(mlir::Value to, mlir::Value from);
  /// Returns registers with the value of `tile` that its user may overwrite, copying if necessary.
  mlir::Value getWritableRegisters(mlir::Value tile);
  mlir::Value get(mlir::Value array, mlir::Value index);
  void set(mlir::Value array, mlir::Value index, mlir::Value value);
  mlir::Value slice(mlir::Value array, mlir::Value start, int size);

  void buildUnrolledLoop(int count, llvm::StringRef name, llvm::function_ref<void(IntValue)> body);
  mlir::Value ptx(const Instruction& instruction, mlir::ValueRange operands = {},
                  mlir::Type result = nullptr);
  mlir::Value bitcast(mlir::Value value, mlir::Type to);
  /// Returns `value` from lane `lane ^ mask`.
  mlir::Value shuffleXor(mlir::Value value, int mask);
  /// Rounds two f32 values to 16 bits each, and packs them into one register.
  mlir::Value pack(mlir::Value low, mlir::Value high, mlir::Type element);

  const int warpCount; ///< Consumer warps only.
  const bool isHopper;
  IntValue index, lane, warp, shared;
  /// The registers of each tile, and the address of each slot.
  llvm::DenseMap<mlir::Value, mlir::Value> registersByValue;

private:
  llvm::DenseSet<mlir::Value> singleUseValues;
};

int getRegisterCount(mlir::Value array);
/// PTX's name for a 16-bit float type.
llvm::StringRef getPtxTypeName(mlir::Type element);

} // namespace attnc
