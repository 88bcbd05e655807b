#pragma once

#include <array>
#include <cinttypes>
#include <cstdio>
#include <new>

namespace attnc {

/// A std::bad_alloc whose message gives the size and the purpose of the allocation.
class OutOfMemoryError : public std::bad_alloc {
public:
  OutOfMemoryError(int64_t bytes, const char* purpose) {
    std::snprintf(message_.data(), message_.size(),
                  "out of memory: cannot allocate %" PRId64 " bytes for %s", bytes, purpose);
  }

  const char* what() const noexcept override { return message_.data(); }

private:
  std::array<char, 160> message_{}; ///< Not a string, which would allocate.
};

} // namespace attnc
