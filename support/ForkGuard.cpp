#include "support/ForkGuard.h"

#include <pthread.h>

#include <memory>

namespace attnc {
namespace {

std::shared_mutex forkMutex;

// The child's thread has a new id, so it cannot unlock what the parent's locked.
[[maybe_unused]] const int registered = pthread_atfork(
    [] { forkMutex.lock(); }, [] { forkMutex.unlock(); }, [] { std::construct_at(&forkMutex); });

} // namespace

std::shared_lock<std::shared_mutex> delayFork() { return std::shared_lock(forkMutex); }

} // namespace attnc
