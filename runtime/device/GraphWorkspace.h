// Workspaces of captured calls. A stream-ordered allocation would add memory nodes to the graph,
// which then cannot be cloned, embedded or instantiated twice. These are ordinary allocations, and
// the graph and its copies keep them alive through a CUDA user object.
#pragma once

#include "runtime/device/CudaDriver.h"

#include <cstdint>

namespace attnc {

/// Both need the context to be current, and a `RelaxedCaptureScope`.
CUdeviceptr acquireGraphWorkspace(int64_t bytes, unsigned long long contextId, CUstream stream,
                                  const StreamCapture& capture);
void freeUnusedGraphWorkspaces(unsigned long long contextId);

} // namespace attnc
