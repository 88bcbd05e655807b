// Query and key indexing of dense, packed and paged tensors, for the reference implementation.
#pragma once

#include "reference/Workload.h"

namespace attnc::cli {

struct QueryRow {
  int64_t sequence, head, kvHead;
  int64_t query; ///< This and the following fields are relative to the sequence.
  int64_t queryCount, keyCount;
  int64_t diagonal;
  int64_t firstVisible, endVisible; ///< The key range that the causal and window masks keep.
};

class ReferenceRows {
public:
  /// Throws InputError for an offset, a length or a page out of range.
  explicit ReferenceRows(const Workload& workload);

  /// `index` is a flat index over all dims of q except the last. Returns nullopt for a row that
  /// belongs to no sequence.
  std::optional<QueryRow> at(int64_t index) const;
  /// Returns a flat index over all dims of k except the last.
  int64_t getKeyRowIndex(const QueryRow& row, int64_t key) const;
  double estimateKeyCount() const;

private:
  const Workload& workload_;
  std::vector<int64_t> queryOffsets_, keyOffsets_, keyLengths_, pageTable_;
  int64_t kvCapacity_; ///< Maximum key count per sequence, or the total if keys are packed.
};

} // namespace attnc::cli
