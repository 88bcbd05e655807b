// The default schedule of a variant, for each class of problem size.
#pragma once

#include "ir/kernel/Schedule.h"

namespace attnc {

/// Problem size classes, each with its own default schedule.
enum class QueryLengthClass { Decode, MultiTokenDecode, Short, Medium, Long };

QueryLengthClass classifyShape(const Target& target, int64_t queries);

/// Returns Long if computing dQ in the dK/dV kernel is faster, and otherwise Short. `totalKvHeads`
/// is batch * kv_heads, and `threadCount` applies only to the CPU.
QueryLengthClass classifyBackward(const Target& target, int64_t queries, int64_t totalKvHeads,
                                  int threadCount);

/// Whether a reduction of `reductionLength` terms would exceed the dtype's tolerance on tensor
/// cores, which truncate when they accumulate.
bool requiresAccumulatorPromotion(const Target& target, DataType element, int64_t reductionLength);

/// The best known schedule that fits the target.
Schedule defaultSchedule(const Variant& variant, const Target& target, QueryLengthClass shape);

/// Returns `schedule` with another tile size and the same row count per GPU warp.
Schedule resizeTile(Schedule schedule, int rows, int columns);

} // namespace attnc
