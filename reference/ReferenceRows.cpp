#include "reference/ReferenceRows.h"

#include "ir/spec/Spec.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc::cli {
namespace {

std::vector<int64_t> readIntegers(const Workload& workload, std::string_view name) {
  std::vector<int64_t> values;
  if (const HostTensor* tensor = workload.find(name))
    for (int64_t index = 0; index < tensor->getElementCount(); ++index)
      values.push_back(static_cast<int64_t>(tensor->get(index)));
  return values;
}

// A GPU call does not necessarily reject out-of-range values, so they are validated here.
void checkInRange(bool isInRange, std::string_view name) {
  if (!isInRange)
    fail<InputError>(name, " has a value out of range. Run with --device cpu to locate it");
}

bool areValidOffsets(const std::vector<int64_t>& values, int64_t maxOffset) {
  return values.empty() ||
         (values[0] >= 0 && std::ranges::is_sorted(values) && values.back() <= maxOffset);
}

} // namespace

ReferenceRows::ReferenceRows(const Workload& workload)
    : workload_(workload), queryOffsets_(readIntegers(workload, kQueryOffsets)),
      keyOffsets_(readIntegers(workload, kKeyOffsets)),
      keyLengths_(readIntegers(workload, kKeyLengths)),
      pageTable_(readIntegers(workload, kPageTable)),
      kvCapacity_(workload.k.size(2) *
                  (workload.find(kPageTable) ? workload.find(kPageTable)->size(3) : 1)) {
  checkInRange(areValidOffsets(queryOffsets_, workload.q.size(2)), kQueryOffsets);
  checkInRange(areValidOffsets(keyOffsets_, kvCapacity_), kKeyOffsets);
  for (size_t b = 0; b < keyLengths_.size(); ++b) {
    const int64_t capacity =
        keyOffsets_.empty() ? kvCapacity_ : keyOffsets_[b + 1] - keyOffsets_[b];
    checkInRange(keyLengths_[b] >= 0 && keyLengths_[b] <= capacity, kKeyLengths);
    for (int64_t key = 0; !pageTable_.empty() && key < keyLengths_[b]; key += workload.k.size(2)) {
      const int64_t page = pageTable_[(b * kvCapacity_ + key) / workload.k.size(2)];
      checkInRange(page >= 0 && page < workload.k.size(0), kPageTable);
    }
  }
}

std::optional<QueryRow> ReferenceRows::at(int64_t index) const {
  const HostTensor& q = workload_.q;
  int64_t sequence = index / q.size(2) / q.size(1), query = index % q.size(2),
          queryCount = q.size(2);
  if (!queryOffsets_.empty()) {
    const auto end = std::ranges::upper_bound(queryOffsets_, query);
    if (end == queryOffsets_.begin() || end == queryOffsets_.end()) return std::nullopt;
    sequence = end - queryOffsets_.begin() - 1;
    query -= end[-1];
    queryCount = end[0] - end[-1];
  }
  int64_t keyCount =
      keyOffsets_.empty() ? kvCapacity_ : keyOffsets_[sequence + 1] - keyOffsets_[sequence];
  if (!keyLengths_.empty()) keyCount = keyLengths_[sequence];

  const Spec& spec = workload_.spec;
  const int64_t head = index / q.size(2) % q.size(1);
  const int64_t diagonal = spec.align == Align::BottomRight ? query + keyCount - queryCount : query;
  const int64_t maxDistance = queryCount + keyCount;
  const int64_t leftWindow = std::min(spec.window.left.value_or(maxDistance), maxDistance);
  const int64_t rightWindow =
      spec.causal ? 0 : std::min(spec.window.right.value_or(maxDistance), maxDistance);
  return QueryRow{.sequence = sequence,
                  .head = head,
                  .kvHead = head / (q.size(1) / workload_.k.size(1)),
                  .query = query,
                  .queryCount = queryCount,
                  .keyCount = keyCount,
                  .diagonal = diagonal,
                  .firstVisible = std::clamp<int64_t>(diagonal - leftWindow, 0, keyCount),
                  .endVisible = std::clamp<int64_t>(diagonal + rightWindow + 1, 0, keyCount)};
}

int64_t ReferenceRows::getKeyRowIndex(const QueryRow& row, int64_t key) const {
  const int64_t length = workload_.k.size(2);
  int64_t batchOrPage = row.sequence;
  if (!keyOffsets_.empty()) {
    batchOrPage = 0;
    key += keyOffsets_[row.sequence];
  } else if (!pageTable_.empty()) {
    batchOrPage = pageTable_[(row.sequence * kvCapacity_ + key) / length];
  }
  return (batchOrPage * workload_.k.size(1) + row.kvHead) * length + key % length;
}

double ReferenceRows::estimateKeyCount() const {
  return static_cast<double>(kvCapacity_) / (keyOffsets_.size() > 1 ? keyOffsets_.size() - 1 : 1);
}

} // namespace attnc::cli
