#pragma once

#include <shared_mutex>

namespace attnc {

/// Blocks fork() in other threads until the returned lock is released. Code that takes locks, in
/// attnc or in a compiler library, holds it so that a child never inherits a lock without its
/// owning thread.
[[nodiscard]] std::shared_lock<std::shared_mutex> delayFork();

} // namespace attnc
