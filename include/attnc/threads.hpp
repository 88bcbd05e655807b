// Runs CPU calls on the host application's thread pool. See docs/c-api.md.
#pragma once

#include "attnc.h"

namespace attnc {

/// During this object's lifetime, CPU calls from the constructing thread use the host's thread pool
/// instead of attnc's. Two pools that spin-wait between calls would compete for cores. Instances
/// may nest; the innermost one takes effect.
class ATTNC_API BorrowedThreads {
public:
  using Task = void (*)(void* context);

  /// `count` includes the calling thread, and replaces `threads()`.
  explicit BorrowedThreads(int count);
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;
  virtual ~BorrowedThreads();

  /// Calls `task(context)` up to `copies` times, in parallel if possible, and waits for those calls
  /// to return. The calls divide the work among themselves and do not throw.
  virtual void run(int copies, Task task, void* context) = 0;

  [[nodiscard]] int count() const { return count_; }

private:
  int count_;
  BorrowedThreads* outer_;
};

} // namespace attnc
