#pragma once

#include "support/StringUtils.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace attnc {

inline size_t computeEditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (character != to[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

/// Returns the element of `names`, which must not be empty, that is most similar to `word`.
template <typename Names> std::string nearest(std::string_view word, const Names& names) {
  const std::string query = toLowerCase(excerpt(word));
  // A name that is a substring of `word`, as in num_heads or batch_size, ranks first regardless of
  // edit distance.
  const auto distance = [&](std::string_view name) {
    const std::string candidate = toLowerCase(excerpt(name));
    const bool isSubstring =
        candidate == query || (candidate.size() > 3 && query.find(candidate) != query.npos);
    return std::pair(!isSubstring, computeEditDistance(query, candidate));
  };
  return std::string(*std::ranges::min_element(names, {}, distance));
}

} // namespace attnc
