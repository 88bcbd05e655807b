// The constants of the cost model for GPUs. scripts/fit-cost-model rewrites their values.
#pragma once

namespace attnc {

/// Rates are for one SM. The unit of time is fixed by wgmma's 2048 multiply-adds per cycle.
struct CostParameters {
  double mmaSyncMultiplyAddsPerCycle = 1024;
  double sharedMemoryBytesPerCycle = 128;
  double l2BytesPerCycle = 32;
  double instructionsPerScore = 9;
  double instructionsPerAccumulator = 1;
  /// The fraction of the shorter of softmax and MMA that the longer does not hide: with several
  /// warpgroups or blocks that overlap, and without.
  double exposedFractionWithOverlap = 0.25;
  double exposedFractionWithoutOverlap = 0.7;
  double cyclesPerIteration = 100;
  double cyclesPerWorkTile = 500;
  double cyclesPerOutputElement = 0.125;
  double splitKvMergeCycles = 4000;
};

} // namespace attnc
