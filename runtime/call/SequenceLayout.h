#pragma once

#include "runtime/call/NamedInputs.h"

#include <optional>

namespace attnc {

/// How a call's sequences are stored in q, k and v: along the batch dim, packed, or paged.
struct SequenceLayout {
  const Tensor* queryOffsets = nullptr;
  const Tensor* keyOffsets = nullptr;
  const Tensor* keyLengths = nullptr;
  const Tensor* pageTable = nullptr;
  std::optional<Ragged> ragged; ///< Empty if all four tensors above are null.
  int64_t count = 0;
  int64_t maxKeyCount = 0; ///< The upper bound on the KV length of one sequence.
  int64_t pageCount = 0;

  /// Throws InputError. Keeps pointers into `named`.
  SequenceLayout(const Spec& spec, const NamedInputs& named, const Tensor& q, const Tensor& k);

  /// Returns the mean sequence length, rounded up, if `offsets` partitions `totalLength`. Returns
  /// `totalLength` if `offsets` is null.
  int64_t getAverageLength(int64_t totalLength, const Tensor* offsets) const {
    return offsets ? (totalLength + count - 1) / count : totalLength;
  }

  /// Throws InputError if an offset, a length or a page index is out of range. Reads the tensors,
  /// which must be in host memory.
  void checkValues(const Spec& spec, int64_t totalQueryCount) const;

private:
  void readShapes(const Spec& spec, const Tensor& q, const Tensor& k);
};

/// Throws UnsupportedError if this combination of ragged layout, mask and direction is unsupported.
void checkRaggedSupport(const Ragged& ragged, bool hasMask, Direction direction);

} // namespace attnc
