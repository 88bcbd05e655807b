#include "schedule/Heuristics.h"

#include "schedule/CpuHeuristics.h"
#include "schedule/CudaHeuristics.h"

namespace attnc {

QueryLengthClass classifyShape(const Target& target, int64_t queries) {
  return target.isCuda() ? classifyGpuShape(queries) : classifyCpuShape(target, queries);
}

QueryLengthClass classifyBackward(const Target& target, int64_t queries, int64_t totalKvHeads,
                                  int threadCount) {
  // Separate kernels need 7 matmuls instead of 5, but a serial dQ reduction leaves threads idle in
  // the last wave.
  const int64_t waveCount = (totalKvHeads + threadCount - 1) / threadCount;
  const bool shouldFuseDq =
      target.isCuda() ? queries > 256 : 5 * waveCount * threadCount <= 7 * totalKvHeads;
  return shouldFuseDq ? QueryLengthClass::Long : QueryLengthClass::Short;
}

bool requiresAccumulatorPromotion(const Target& target, DataType element, int64_t reductionLength) {
  // Every 16 terms add a relative error of about 2^-25. These limits keep the total below a quarter
  // of the tolerance.
  return target.isCuda() && getByteWidth(element) == 2 &&
         reductionLength > (element == DataType::F16 ? 1 << 17 : 1 << 20);
}

Schedule defaultSchedule(const Variant& variant, const Target& target, QueryLengthClass shape) {
  // Avoid a serial dQ reduction for a packed CPU backward with `keep`: the block mask of every
  // sequence would be sized for the total token count.
  if (variant.backward && variant.keep && variant.ragged && variant.ragged->keyOffsets &&
      !target.isCuda())
    shape = QueryLengthClass::Short;
  Schedule schedule = target.isCuda() ? getGpuSchedule(variant, target, shape)
                                      : getCpuSchedule(variant, target, shape);
  // With few queries, building a block mask from a mask tensor costs more than it saves.
  const bool hasManyQueries =
      shape >= QueryLengthClass::Medium || (variant.backward && !target.isCuda());
  schedule.buildBlockMask = variant.keep || (variant.mask && hasManyQueries);
  schedule.preserveTileOrder = variant.batchInvariant;
  return schedule;
}

Schedule resizeTile(Schedule schedule, int rows, int columns) {
  schedule.consumerWarpCount = schedule.consumerWarpCount * rows / schedule.blockM;
  schedule.blockM = rows;
  schedule.blockN = columns;
  return schedule;
}

} // namespace attnc
