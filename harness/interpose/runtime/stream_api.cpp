// Streams, events, and graphs that are built by stream capture.
#include <algorithm>
#include <utility>

#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {
namespace {

Error begin_capture(StreamHandle handle) {
  return run_api_call([&](Runtime& runtime) {
    runtime.get_host().require_own_resources("cudaStreamBeginCapture");
    Stream& stream = runtime.get_stream(handle);
    require_api(stream.get_capture_status() == CaptureStatus::none, Error::IllegalState);
    stream.capture = std::make_shared<StreamCapture>(handle);
  });
}

}  // namespace

LANECHECK_CUDA_API Error cudaStreamCreateWithPriority(StreamHandle* stream, unsigned flags, int priority) {
  return run_api_call([&](Runtime& runtime) {
    require_api(stream != nullptr);
    *stream = runtime.streams.add_object({flags, priority});
  });
}
LANECHECK_CUDA_API Error cudaStreamCreateWithFlags(StreamHandle* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
LANECHECK_CUDA_API Error cudaStreamCreate(StreamHandle* stream) {
  return cudaStreamCreateWithFlags(stream, 0);
}

LANECHECK_CUDA_API Error cudaStreamDestroy(StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) { runtime.streams.remove_object(stream); });
}

LANECHECK_CUDA_API Error cudaStreamGetFlags(StreamHandle stream, unsigned* flags) {
  return run_api_call([&](Runtime& runtime) { *flags = runtime.get_stream(stream).flags; });
}
LANECHECK_CUDA_API Error cudaStreamGetPriority(StreamHandle stream, int* priority) {
  return run_api_call([&](Runtime& runtime) { *priority = runtime.get_stream(stream).priority; });
}
// Its attributes only tune performance.
LANECHECK_CUDA_API Error cudaStreamSetAttribute() { return Error::Success; }

LANECHECK_CUDA_API Error cudaStreamSynchronize(StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) { runtime.synchronize_stream("cudaStreamSynchronize", stream); });
}
LANECHECK_CUDA_API Error cudaStreamQuery(StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) { runtime.synchronize_stream("cudaStreamQuery", stream); });
}

LANECHECK_CUDA_API Error cudaLaunchHostFunc(StreamHandle stream, void (*function)(void*), void* data) {
  return run_api_call([&](Runtime& runtime) {
    runtime.get_host().require_own_resources("cudaLaunchHostFunc");
    runtime.enqueue_operation(stream, [=] { function(data); });
  });
}

LANECHECK_CUDA_API Error cudaStreamAddCallback(StreamHandle stream,
                                               void (*function)(StreamHandle, Error, void*), void* data,
                                               unsigned /*flags*/) {
  return run_api_call([&](Runtime& runtime) {
    runtime.synchronize_stream("cudaStreamAddCallback", stream);
    function(stream, Error::Success, data);
  });
}

LANECHECK_CUDA_API Error cudaEventCreateWithFlags(void** event, unsigned flags) {
  return run_api_call([&](Runtime& runtime) {
    require_api(event != nullptr);
    *event = runtime.events.add_object({flags});
  });
}
LANECHECK_CUDA_API Error cudaEventCreate(void** event) { return cudaEventCreateWithFlags(event, 0); }

LANECHECK_CUDA_API Error cudaEventDestroy(void* event) {
  return run_api_call([&](Runtime& runtime) { runtime.events.remove_object(event); });
}

LANECHECK_CUDA_API Error cudaEventRecord(void* handle, StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) {
    Event& event = *runtime.events.get_object(handle);
    event.capture = runtime.get_stream(stream).capture;
    event.time = std::chrono::steady_clock::now();
  });
}
LANECHECK_CUDA_ALIAS(cudaEventRecord, WithFlags);
LANECHECK_CUDA_ALIAS(cudaEventRecord, WithFlags_ptsz);

LANECHECK_CUDA_API Error cudaEventSynchronize(void* event) {
  return run_api_call([&](const Runtime& runtime) {
    runtime.events.get_object(event);
    require_success(runtime.sticky_error);
  });
}
LANECHECK_CUDA_API Error cudaEventQuery(void* event) { return cudaEventSynchronize(event); }

// The time is the emulator's.
LANECHECK_CUDA_API Error cudaEventElapsedTime(float* milliseconds, void* start, void* stop) {
  return run_api_call([&](const Runtime& runtime) {
    const auto get_time = [&](void* handle) {
      constexpr unsigned kDisableTiming = 2;
      const Event& event = *runtime.events.get_object(handle);
      if (!event.time || (event.flags & kDisableTiming) != 0) throw ApiError{Error::InvalidResourceHandle};
      return *event.time;
    };
    require_api(milliseconds != nullptr);
    *milliseconds = std::chrono::duration<float, std::milli>(get_time(stop) - get_time(start)).count();
  });
}

// A stream that waits for a captured event joins the capture.
LANECHECK_CUDA_API Error cudaStreamWaitEvent(StreamHandle stream, void* handle, unsigned /*flags*/) {
  return run_api_call([&](Runtime& runtime) {
    const Event& event = *runtime.events.get_object(handle);
    if (event.capture != nullptr && event.capture->status != CaptureStatus::none)
      runtime.get_stream(stream).capture = event.capture;
  });
}

LANECHECK_CUDA_API Error cudaStreamBeginCapture(StreamHandle stream, int /*mode*/) {
  if (stream != nullptr) return begin_capture(stream);
  return run_api_call([](Runtime& /*runtime*/) { throw ApiError{Error::StreamCaptureUnsupported}; });
}
LANECHECK_CUDA_API Error cudaStreamBeginCapture_ptsz(StreamHandle stream, int /*mode*/) {
  return begin_capture(stream);
}

LANECHECK_CUDA_API Error cudaStreamEndCapture(StreamHandle handle, void** graph) {
  return run_api_call([&](Runtime& runtime) {
    const Stream& stream = runtime.get_stream(handle);
    require_api(stream.get_capture_status() != CaptureStatus::none, Error::IllegalState);
    StreamCapture& capture = *stream.capture;
    require_api(capture.origin == handle, Error::StreamCaptureUnmatched);
    *graph = nullptr;
    require_api(std::exchange(capture.status, CaptureStatus::none) == CaptureStatus::active,
                Error::StreamCaptureInvalidated);
    *graph = runtime.graphs.add_object(std::move(capture.graph));
  });
}

LANECHECK_CUDA_API Error cudaStreamIsCapturing(StreamHandle stream, CaptureStatus* status) {
  return run_api_call([&](Runtime& runtime) { *status = runtime.get_stream(stream).get_capture_status(); });
}

// The mode only decides which invalid calls are detected.
LANECHECK_CUDA_API Error cudaThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current_mode = 0;
  std::swap(*mode, current_mode);
  return Error::Success;
}

// An executable graph is a copy. The order of capture satisfies every dependency.
LANECHECK_CUDA_API Error cudaGraphInstantiate(void** executable, void* graph) {
  return run_api_call(
      [&](Runtime& runtime) { *executable = runtime.graphs.add_object(*runtime.graphs.get_object(graph)); });
}
LANECHECK_CUDA_ALIAS(cudaGraphInstantiate, WithFlags);
LANECHECK_CUDA_API Error cudaGraphClone(void** clone, void* graph) {
  return cudaGraphInstantiate(clone, graph);
}

LANECHECK_CUDA_API Error cudaGraphDestroy(void* graph) {
  return run_api_call([&](Runtime& runtime) { runtime.graphs.remove_object(graph); });
}
LANECHECK_CUDA_API Error cudaGraphExecDestroy(void* executable) { return cudaGraphDestroy(executable); }

LANECHECK_CUDA_API Error cudaGraphGetNodes(void* handle, void** nodes, size_t* node_count) {
  return run_api_call([&](const Runtime& runtime) {
    Graph& graph = *runtime.graphs.get_object(handle);
    *node_count = nodes != nullptr ? std::min(*node_count, graph.size()) : graph.size();
    for (size_t index = 0; nodes != nullptr && index < *node_count; ++index) nodes[index] = &graph[index];
  });
}

LANECHECK_CUDA_API Error cudaGraphUpload() { return Error::Success; }

LANECHECK_CUDA_API Error cudaGraphLaunch(void* executable, StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) {
    runtime.enqueue_operation(stream, [graph = runtime.graphs.get_object(executable)] {
      for (const auto& operation : *graph) operation();
    });
  });
}

LANECHECK_CUDA_ALIAS(cudaStreamGetFlags, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamGetPriority, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamSetAttribute, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamSynchronize, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamQuery, _ptsz);
LANECHECK_CUDA_ALIAS(cudaLaunchHostFunc, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamAddCallback, _ptsz);
LANECHECK_CUDA_ALIAS(cudaEventRecord, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamWaitEvent, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamEndCapture, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamIsCapturing, _ptsz);
LANECHECK_CUDA_ALIAS(cudaGraphUpload, _ptsz);
LANECHECK_CUDA_ALIAS(cudaGraphLaunch, _ptsz);

}  // namespace lanecheck::interpose
