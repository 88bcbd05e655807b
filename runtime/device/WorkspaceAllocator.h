#pragma once

#include <cstdint>
#include <functional>

namespace attnc {

/// Calls `callback` with the address of `bytes` of temporary memory on CUDA device `gpu`, or on the
/// CPU if `gpu` is -1. On a GPU, only work that `callback` enqueues on `stream` may use the memory.
/// Supports graph capture. Synchronizes `stream` only on a device without memory pools.
void runWithTemporaryWorkspace(int64_t bytes, int gpu, void* stream,
                               const std::function<void(int64_t)>& callback);

} // namespace attnc
