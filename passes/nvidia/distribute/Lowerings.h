#pragma once

#include "passes/nvidia/distribute/ThreadBuilder.h"
#include "passes/utils/Paging.h"

// Each function builds the per-thread code of an op at the ThreadBuilder's insertion point.
namespace attnc {

// Elementwise.cpp
void lower(ThreadBuilder&, tile::SplatOp);
void lower(ThreadBuilder&, tile::MapOp);
void lower(ThreadBuilder&, tile::TruncFOp);
void lower(ThreadBuilder&, tile::RowMaxOp);
void lower(ThreadBuilder&, tile::RowSumOp);
void lower(ThreadBuilder&, tile::AnyOp);
void lower(ThreadBuilder&, nv::ThreadReduceAddOp);
void lower(ThreadBuilder&, nv::QuadReduceAddOp);

// Random.cpp
void lower(ThreadBuilder&, tile::RandomOp);

// GlobalMemory.cpp
void lower(ThreadBuilder&, tile::LoadOp);
void lower(ThreadBuilder&, tile::StoreOp);
void lower(ThreadBuilder&, tile::AccumulateOp);
void lower(ThreadBuilder&, tile::ScatterAddOp);
/// Converts the low bits of `bits`, an element of `storedType`, to `resultType`.
mlir::Value decodeElement(ThreadBuilder&, mlir::Value bits, mlir::Type storedType,
                          mlir::Type resultType);
/// Rewrites a scalar load of a 16-bit float as an integer load and a conversion.
void legalizeFloat16Load(ThreadBuilder&, tile::LoadScalarOp);

/// NaN as one f32, and as two f16 or bf16 values.
inline constexpr int kNanBits = -1;

/// Addressing and bounds of a view, relative to the first element of a tile.
struct GlobalTileAccess {
  GlobalTileAccess(ThreadBuilder& thread, mlir::Value view, mlir::ValueRange indices,
                   mlir::ValueRange pages = {}, mlir::Value firstLoadedRow = nullptr);

  IntValue getAddress(IntValue row, IntValue column) const;
  /// Whether a row is read from memory. The others are zeros.
  IntValue hasRow(IntValue row) const;
  /// Whether a row exists, and its page id is out of range. Only for a paged view.
  IntValue isOnInvalidPage(IntValue row) const;
  /// The number of in-bounds columns in `row`: 0 for a row that is not read.
  IntValue getValidColumnCount(IntValue row) const;
  /// Whether every vector of `length` columns that starts at a multiple of `length` is aligned, and
  /// is either entirely in bounds or entirely out of bounds.
  bool canVectorize(int length) const;
  /// Loads `count` elements, at most four bytes, as an integer. Returns 0 if out of bounds.
  mlir::Value read(IntValue row, IntValue column, int count = 1) const;

  ThreadBuilder& thread;
  tile::ViewOp view;
  int elementBytes;
  IntValue origin, rowBytes, columnBytes, rows, columns;
  mlir::ValueRange pages; ///< If not empty, `origin` is in the first row of page 0.
  IntValue firstRow;
  std::optional<IntValue> skippedRows; ///< The number of leading rows that read as zeros.

private:
  PagedRow lookUpRow(IntValue row) const;
};

// MmaSync.cpp and Wgmma.cpp
/// Loads 16 rows of 32 bytes into four registers in fragment order, with ldmatrix. `slot` contains
/// the tile or, if `transposed`, its transpose.
void loadMatrixFragment(ThreadBuilder&, mlir::Value destination, mlir::Value slot, bool transposed,
                        IntValue warpRow, IntValue strip, IntValue stepIndex);
void lowerMmaSync(ThreadBuilder&, nv::MmaOp);
void lowerWgmma(ThreadBuilder&, nv::MmaOp);
void lower(ThreadBuilder&, nv::AwaitOp);

// WarpRoles.cpp
/// Branches on the warp's role, and moves each role's unlowered ops into its branch.
mlir::Operation* branchOnRole(ThreadBuilder&, nv::RolesOp);
void lower(ThreadBuilder&, nv::PingpongWaitOp);
void lower(ThreadBuilder&, nv::PingpongArriveOp);

// AsyncPipeline.cpp
class AsyncPipelines {
public:
  /// Initializes the kernel's pipelines at the start of the thread block.
  AsyncPipelines(ThreadBuilder& thread, nv::LaunchOp launch);

  void lower(nv::CopyAsyncOp);
  void lower(nv::StoreSharedOp);
  void lower(nv::WaitOp);
  void lower(nv::LoadSharedOp);
  void lower(nv::ReleaseOp);
  void lower(nv::BarrierOp);

private:
  struct Resources {
    mlir::Value head, tail; ///< Registers with the `PipelineState` of the next copy and wait.
    mlir::Value tensorMap{};
    llvm::SmallVector<IntValue> extents{}; ///< Of the tensor map, outermost first.
  };
  struct PipelineState {
    IntValue stage, parity;
  };

  void createTensorMap(nv::PipelineOp pipeline);
  PipelineState advance(nv::PipelineOp pipeline, mlir::Value cursor);
  IntValue getStageAddress(nv::PipelineOp pipeline, IntValue stage);
  IntValue getFullBarrier(nv::PipelineOp pipeline, IntValue stage);
  IntValue getEmptyBarrier(nv::PipelineOp pipeline, IntValue stage);
  void copyWithTma(nv::PipelineOp pipeline, mlir::ValueRange indices, PipelineState pipelineState);

  ThreadBuilder& thread;
  llvm::DenseMap<mlir::Operation*, Resources> resourcesByPipeline;
  llvm::DenseMap<mlir::Value, IntValue> stageBySlot;
  /// Per cursor and block: the pipeline that advanced it, and the state shared by its pipelines.
  llvm::DenseMap<std::pair<mlir::Value, mlir::Block*>, std::pair<nv::PipelineOp, PipelineState>>
      lastAdvances;
};

} // namespace attnc
