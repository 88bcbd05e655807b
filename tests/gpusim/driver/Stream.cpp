// Streams, events, capture and graphs. Work is done when it is submitted, unless it is captured.

#include "driver/Driver.h"

namespace gpusim {
namespace {

thread_local CUstreamCaptureMode threadCaptureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool isLegacy(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY; }

/// Null for the default streams.
CUstream_st* find(CUstream stream) {
  if (isLegacy(stream) || stream == CU_STREAM_PER_THREAD) return nullptr;
  return driver().streams[stream].get();
}

Capture* captureOf(CUstream stream) { return find(stream) ? stream->capture.get() : nullptr; }

template <class Test> void spoilCaptures(CUresult code, const char* reason, Test forbids) {
  bool any = false;
  for (const auto& [handle, stream] : driver().streams.live)
    if (stream->capture && forbids(*stream)) any = stream->capture->invalidated = true;
  require(!any, code, reason);
}

bool blocksLegacyStream(const CUstream_st& stream) {
  return stream.context == &currentContext() && !(stream.flags & CU_STREAM_NON_BLOCKING);
}

void checkUsable(CUstream stream) {
  contextOf(stream);
  if (isLegacy(stream))
    spoilCaptures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                  "the legacy stream would wait for a stream that is capturing",
                  blocksLegacyStream);
  const Capture* capture = captureOf(stream);
  require(!capture || !capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "an earlier call spoiled the capture");
}

void waitFor(CUstream stream) {
  checkUsable(stream);
  spoilCaptures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing",
                [&](const CUstream_st& other) { return &other == stream; });
}

void waitFor(CUevent event) {
  if (const auto capture = driver().events[event]->capture.lock()) {
    capture->invalidated = true;
    throw Refusal{CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capturing stream"};
  }
  require(event->context->sticky == CUDA_SUCCESS, event->context->sticky, "");
}

} // namespace

CUctx_st& contextOf(CUstream stream) {
  if (!find(stream)) return currentContext();
  require(stream->context->sticky == CUDA_SUCCESS, stream->context->sticky, "");
  return *stream->context;
}

bool isCapturing(CUstream stream) { return captureOf(stream) != nullptr; }

void submit(CUstream stream, std::function<void()> work) {
  checkUsable(stream);
  if (Capture* capture = captureOf(stream))
    capture->graph->nodes.push_back(std::move(work));
  else
    work();
}

void forbidUnsafeCallInCapture() {
  if (threadCaptureMode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  spoilCaptures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is capturing",
                [](const CUstream_st& stream) {
                  const Capture& capture = *stream.capture;
                  if (capture.thread == std::this_thread::get_id())
                    return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
                  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                         threadCaptureMode == CU_STREAM_CAPTURE_MODE_GLOBAL;
                });
}

void forbidContextWaitInCapture(const CUctx_st& context) {
  spoilCaptures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is capturing",
                [&](const CUstream_st& stream) { return stream.context == &context; });
}

} // namespace gpusim

using namespace gpusim;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return serve(__func__, [&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    give(stream, driver().streams.add(
                     std::make_shared<CUstream_st>(CUstream_st{&currentContext(), flags})));
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
  return serve(__func__, [&] { driver().streams.remove(stream); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return serve(__func__, [&] { give(context, &contextOf(stream)); });
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  return serve(__func__, [&] { give(device, contextOf(stream).device); });
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  return serve(__func__, [&] { give(flags, find(stream) ? stream->flags : 0); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return serve(__func__, [&] { waitFor(stream); });
}

CUresult cuStreamQuery(CUstream stream) {
  return serve(__func__, [&] { waitFor(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return serve(__func__, [&] {
    checkUsable(stream);
    const std::shared_ptr<Capture> capture = driver().events[event]->capture.lock();
    if (!capture) return;
    // Waiting for a captured event draws the stream into that capture.
    require(find(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a default stream cannot capture");
    require(!stream->capture || stream->capture == capture, CUDA_ERROR_STREAM_CAPTURE_MERGE,
            "the event belongs to another capture");
    stream->capture = capture;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return serve(__func__, [&] {
    give(event,
         driver().events.add(std::make_shared<CUevent_st>(CUevent_st{&currentContext(), flags})));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return serve(__func__, [&] { driver().events.remove(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return serve(__func__, [&] {
    checkUsable(stream);
    require(driver().events[event]->context == &contextOf(stream), CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream belong to different contexts");
    event->capture = find(stream) ? stream->capture : nullptr;
    if (!isCapturing(stream)) event->time = std::chrono::steady_clock::now();
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return serve(__func__, [&] { waitFor(event); });
}

CUresult cuEventQuery(CUevent event) {
  return serve(__func__, [&] { waitFor(event); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return serve(__func__, [&] {
    for (CUevent event : {start, end}) {
      waitFor(event);
      require(event->time && !(event->flags & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE,
              "the event has not been recorded, or keeps no time");
    }
    give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return serve(__func__, [&] {
    require(find(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a default stream cannot capture");
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    static cuuint64_t lastId = 0;
    stream->capture =
        std::make_shared<Capture>(Capture{stream, mode, std::this_thread::get_id(), ++lastId,
                                          driver().graphs.add(std::make_shared<CUgraph_st>())});
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return serve(__func__, [&] {
    give(graph, nullptr);
    require(isCapturing(stream), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    const std::shared_ptr<Capture> capture = stream->capture;
    require(capture->origin == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
            "the capture began in another stream");
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began in another thread");
    for (const auto& [handle, member] : driver().streams.live)
      if (member->capture == capture) member->capture = nullptr;
    if (capture->invalidated) driver().graphs.remove(capture->graph);
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier call spoiled the capture");
    *graph = capture->graph;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return serve(__func__, [&] {
    for (const auto& [handle, other] : driver().streams.live)
      require(!isLegacy(stream) || !other->capture || !blocksLegacyStream(*other),
              CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a blocking stream is capturing");
    const Capture* capture = captureOf(stream);
    give(status, !capture               ? CU_STREAM_CAPTURE_STATUS_NONE
                 : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
}

/// cuda.h no longer declares this version, which every driver for CUDA 12 and later has.
GPUSIM_EXPORT CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                                 cuuint64_t* id, CUgraph* graph,
                                                 const CUgraphNode** dependencies, size_t* count) {
  if (const CUresult result = cuStreamIsCapturing(stream, status)) return result;
  return serve(__func__, [&] {
    require(!dependencies && !count, CUDA_ERROR_NOT_SUPPORTED, "the simulator has no graph edges");
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id) *id = stream->capture->id;
    if (graph) *graph = stream->capture->graph;
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* payload, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  return serve(__func__, [&] {
    require(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CUDA_ERROR_INVALID_VALUE,
            "the simulator needs one reference and CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    give(object, driver().userObjects.add(
                     std::make_shared<CUuserObject_st>(CUuserObject_st{{payload, destroy}})));
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return serve(__func__, [&] {
    require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, CUDA_ERROR_INVALID_VALUE,
            "the simulator only moves one reference");
    driver().graphs[graph]->userObjects.push_back(driver().userObjects[object]);
    driver().userObjects.remove(object);
  });
}

CUresult cuGraphClone(CUgraph* clone, CUgraph graph) {
  return serve(__func__, [&] {
    require(!driver().graphs[graph]->hasMemoryNodes, CUDA_ERROR_NOT_SUPPORTED,
            "a graph with memory nodes cannot be cloned");
    give(clone, driver().graphs.add(std::make_shared<CUgraph_st>(*graph)));
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return serve(__func__, [&] {
    require(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "bad mode");
    std::swap(*mode, threadCaptureMode);
  });
}

/// Nodes can be counted but not inspected.
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return serve(__func__, [&] {
    require(!nodes, CUDA_ERROR_NOT_SUPPORTED, "the simulator only counts nodes");
    give(count, driver().graphs[graph]->nodes.size());
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return serve(__func__, [&] {
    give(executable, driver().executables.add(std::make_shared<CUgraphExec_st>(
                         CUgraphExec_st{*driver().graphs[graph]})));
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return serve(__func__, [&] {
    for (const auto& node : driver().executables[executable]->nodes) submit(stream, node);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve(__func__, [&] { driver().graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve(__func__, [&] { driver().executables.remove(executable); });
}

/// The name that every driver for CUDA 12 has.
#undef cuEventElapsedTime
GPUSIM_EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
