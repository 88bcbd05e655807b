#include "runtime/device/GraphWorkspace.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

namespace attnc {
namespace {

/// Calls with the same owner are serialized in their graph, so they can share a buffer.
struct Owner {
  cuuint64_t captureId = 0;
  CUstream stream = nullptr;
  std::thread::id thread; ///< Each thread has its own stream under the handle CU_STREAM_PER_THREAD.

  bool operator==(const Owner&) const = default;
};

struct Buffer {
  unsigned long long contextId;
  CUdeviceptr address;
  int64_t bytes;
  Owner owner{};
  std::atomic<bool> isRetained = false; ///< By a graph.
};

struct Buffers {
  std::mutex mutex;
  std::list<Buffer> entries;
  std::atomic<int> releaseCount = 0; ///< Since unused buffers were last freed.
};

Buffers& getBuffers() {
  static Buffers& buffers = *new Buffers; // A graph may be destroyed at exit.
  return buffers;
}

/// The driver calls this on an internal thread, where CUDA calls are not allowed.
void releaseBuffer(void* buffer) {
  static_cast<Buffer*>(buffer)->isRetained = false;
  ++getBuffers().releaseCount;
}

void retainBuffer(Buffer& buffer, CUgraph graph) {
  CUuserObject object = nullptr;
  ATTNC_CUDA(cuUserObjectCreate, &object, &buffer, releaseBuffer, 1,
             CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  buffer.isRetained = true;
  ATTNC_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

} // namespace

CUdeviceptr acquireGraphWorkspace(int64_t bytes, unsigned long long contextId, CUstream stream,
                                  const StreamCapture& capture) {
  Buffers& buffers = getBuffers();
  const std::lock_guard lock(buffers.mutex);
  const Owner owner{capture.id, stream, std::this_thread::get_id()};
  auto match = std::ranges::find_if(buffers.entries, [&](const Buffer& buffer) {
    return buffer.contextId == contextId && buffer.bytes >= bytes &&
           (buffer.owner == owner || !buffer.isRetained);
  });
  if (match == buffers.entries.end()) {
    CUdeviceptr address = 0;
    ATTNC_CUDA(cuMemAlloc, &address, bytes);
    match = buffers.entries.emplace(buffers.entries.end(), contextId, address, bytes);
  }
  if (!match->isRetained) retainBuffer(*match, capture.graph);
  match->owner = owner;
  return match->address;
}

void freeUnusedGraphWorkspaces(unsigned long long contextId) {
  Buffers& buffers = getBuffers();
  if (buffers.releaseCount == 0) return;
  const std::lock_guard lock(buffers.mutex);
  buffers.releaseCount = 0;
  buffers.entries.remove_if([&](const Buffer& buffer) {
    if (buffer.isRetained) return false;
    if (buffer.contextId == contextId) return !ATTNC_CUDA_FUNCTION(cuMemFree)(buffer.address);
    ++buffers.releaseCount; // Deferred to a call in the buffer's context.
    return false;
  });
}

} // namespace attnc
