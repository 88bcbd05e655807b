#include "runtime/call/SequenceLayout.h"

#include "support/StringUtils.h"

namespace attnc {
namespace {

/// Reads one element of a tensor of rank 1 or 2.
int64_t readInt32(const Tensor& tensor, int64_t column, int64_t row = 0) {
  return reinterpret_cast<const int32_t*>(tensor.address)[row * tensor.strides[kLength] + column];
}

void checkShape(const Tensor* tensor, int rank, int64_t leadingSize, const char* expectedShape) {
  if (!tensor) return;
  if (tensor->rank != rank || tensor->shape[ATTNC_MAX_RANK - rank] != leadingSize)
    fail<InputError>(tensor->name, " has shape ", tensor->formatShape(), ", but must have ",
                     expectedShape, " = (", leadingSize, rank == 2 ? ", any)" : ")");
  if (tensor->shape[kWidth] > 1 && !tensor->empty() && tensor->strides[kWidth] != 1)
    fail<InputError>(tensor->name, " has strides ", tensor->formatStrides(),
                     ", but the last must be 1");
}

void requirePacked(const Tensor& tensor, const Tensor& offsets) {
  if (tensor.shape[kBatch] != 1)
    fail<InputError>(tensor.name, " has shape ", tensor.formatShape(), ", but with ", offsets.name,
                     " must have (heads, total length, dim), or a batch of 1");
}

void checkOffsets(const Tensor& offsets, int64_t totalLength) {
  int64_t previous = 0;
  for (int64_t index = 0; index < offsets.shape[kWidth]; ++index) {
    const int64_t offset = readInt32(offsets, index);
    if (offset < previous || offset > totalLength)
      fail<InputError>(offsets.name, "[", index, "] is ", offset, ", but must be from ", previous,
                       " to the total length, which is ", totalLength,
                       ". Tensors are read as (heads, total length, dim)");
    previous = offset;
  }
}

} // namespace

SequenceLayout::SequenceLayout(const Spec& spec, const NamedInputs& named, const Tensor& q,
                               const Tensor& k)
    : count(q.shape[kBatch]), maxKeyCount(k.shape[kLength]) {
  if (!named.getTensors().empty()) {
    queryOffsets = named.find(kQueryOffsets);
    keyOffsets = named.find(kKeyOffsets);
    keyLengths = named.find(kKeyLengths);
    pageTable = named.find(kPageTable);
  }
  if (spec.pageSize && !pageTable)
    fail<InputError>("page_table is missing, but the spec has a page_size");
  if (queryOffsets || keyOffsets || keyLengths || pageTable) readShapes(spec, q, k);
}

void SequenceLayout::readShapes(const Spec& spec, const Tensor& q, const Tensor& k) {
  if (pageTable) {
    if (k.rank != ATTNC_MAX_RANK || maxKeyCount == 0)
      fail<InputError>("k has shape ", k.formatShape(),
                       ", but with page_table must have (pages, "
                       "kv_heads, page_size, head_dim), and a page_size of at least 1");
    if (spec.pageSize && *spec.pageSize != maxKeyCount)
      fail<InputError>("k has shape ", k.formatShape(), " and so page_size ", maxKeyCount,
                       ", but the spec says ", *spec.pageSize);
    pageCount = k.shape[kBatch];
    maxKeyCount *= pageCount == 0 ? 0 : pageTable->shape[kWidth];
  }
  ragged = {.queryOffsets = queryOffsets != nullptr,
            .keyOffsets = keyOffsets != nullptr,
            .keyLengths = keyLengths != nullptr,
            .pageSize = pageTable ? static_cast<int>(k.shape[kLength]) : 0,
            .bottomRight = spec.align == Align::BottomRight};
  checkRaggedSupport(*ragged, /*hasMask=*/false, Direction::Forward);

  if (queryOffsets) {
    requirePacked(q, *queryOffsets);
    count = queryOffsets->shape[kWidth] - 1;
    if (queryOffsets->rank != 1 || count < (q.empty() ? 0 : 1))
      fail<InputError>("q_offsets has shape ", queryOffsets->formatShape(),
                       ", but must have (batch + 1): where each sequence starts, then the end");
  }
  checkShape(queryOffsets, 1, count + 1, "(batch + 1)");
  checkShape(keyOffsets, 1, count + 1, "(batch + 1)");
  checkShape(keyLengths, 1, count, "(batch)");
  checkShape(pageTable, 2, count, "(batch, pages of a sequence)");
  if (keyOffsets)
    requirePacked(k, *keyOffsets);
  else if (queryOffsets && !pageTable && k.shape[kBatch] != count)
    fail<InputError>("k has batch ", k.shape[kBatch], ", but q_offsets has ", count,
                     " sequences. If k is packed too, pass kv_offsets");
}

void SequenceLayout::checkValues(const Spec& spec, int64_t totalQueryCount) const {
  if (queryOffsets) checkOffsets(*queryOffsets, totalQueryCount);
  if (keyOffsets) checkOffsets(*keyOffsets, maxKeyCount);
  for (int64_t b = 0; keyLengths && b < count; ++b) {
    const int64_t length = readInt32(*keyLengths, b);
    const int64_t capacity =
        keyOffsets ? readInt32(*keyOffsets, b + 1) - readInt32(*keyOffsets, b) : maxKeyCount;
    if (length < 0 || length > capacity)
      fail<InputError>("kv_lens[", b, "] is ", length, ", but must be from 0 to ", capacity,
                       ", the keys that the sequence has room for");
    if (!pageTable) continue;
    // Page table entries before the first query's window, or past `length`, are not validated.
    int64_t firstKey = 0;
    if (spec.window.left && ragged->bottomRight) {
      const int64_t queryCount = queryOffsets
                                     ? readInt32(*queryOffsets, b + 1) - readInt32(*queryOffsets, b)
                                     : totalQueryCount;
      firstKey = std::max(length - queryCount, *spec.window.left) - *spec.window.left;
    }
    for (int64_t entry = firstKey / ragged->pageSize; entry * ragged->pageSize < length; ++entry)
      if (const int64_t page = readInt32(*pageTable, entry, b); page < 0 || page >= pageCount)
        fail<InputError>("page_table[", b, ", ", entry, "] is ", page, ", but k has ", pageCount,
                         " pages, counted from 0");
  }
}

void checkRaggedSupport(const Ragged& ragged, bool hasMask, Direction direction) {
  const auto reject = [](const char* reason) { fail<UnsupportedError>(reason); };
  if (ragged.keyOffsets && !ragged.queryOffsets) reject("kv_offsets needs q_offsets too");
  if (ragged.pageSize && !ragged.keyLengths) reject("page_table needs kv_lens too");
  if (ragged.pageSize && ragged.keyOffsets)
    reject("page_table and kv_offsets both say where the keys lie. Pass only one");
  if (ragged.pageSize && direction != Direction::Forward)
    reject("a call with a page_table has no derivative. Pack the keys, and pass kv_offsets");
  if (ragged.queryOffsets && hasMask)
    reject("mask does not go with q_offsets. Use keep or score, which can index tensors");
}

} // namespace attnc
