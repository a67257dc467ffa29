// The emulated driver's stream, event and graph functions.
#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

std::atomic<std::uint64_t>& GetCompletionTick(CUevent event) {
  return reinterpret_cast<Event*>(event)->completion_tick;
}

CUresult ToQueryResult(bool is_complete) {
  return is_complete ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUstreamCaptureStatus GetCaptureStatus(CallScope& call, const Stream& stream) {
  Require(!stream.is_legacy || !call->streams.WouldJoinCapture(stream),
          CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.IsCapturing()) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

std::shared_ptr<Graph> FindGraph(CallScope& call, const void* handle) {
  const auto found = call->graphs.find(handle);
  if (found == call->graphs.end()) {
    call->violations.ReportAndThrow(ViolationKind::kInvalidHandle, CUDA_ERROR_INVALID_VALUE,
                                    "graph ", handle, " is used after its destruction");
  }
  return found->second;
}

template <typename Handle>
Handle AddGraph(CallScope& call, const std::shared_ptr<Graph>& graph) {
  call->graphs[graph.get()] = graph;
  return reinterpret_cast<Handle>(graph.get());
}

CUresult DestroyGraph(const void* handle) {
  return RunDriverCall([&](CallScope& call) { call->graphs.erase(FindGraph(call, handle).get()); });
}

// Returns `count` references to `object`. If `should_move`, the caller loses them.
std::vector<std::shared_ptr<void>> AcquireReferences(CallScope& call, CUuserObject object,
                                                     unsigned count, bool should_move) {
  std::vector<std::shared_ptr<void>>& owned = call->user_objects[object];
  Require(owned.size() >= (should_move ? count : 1));
  std::vector<std::shared_ptr<void>> references(count, owned.back());
  if (should_move) owned.resize(owned.size() - count);
  if (owned.empty()) call->user_objects.erase(object);
  return references;
}

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream* phStream, unsigned int Flags) {
  return RunDriverCall([&](CallScope& call) {
    *phStream = call->streams.Create(call.device(), (Flags & CU_STREAM_NON_BLOCKING) == 0,
                                     this_thread.green_context);
  });
}

CUresult cuStreamCreateWithPriority(CUstream* phStream, unsigned int flags, int priority) {
  const CUresult result = cuStreamCreate(phStream, flags);
  if (result == CUDA_SUCCESS) CallScope().stream(*phStream).priority = priority;
  return result;
}

CUresult cuStreamGetPriority(CUstream hStream, int* priority) {
  return RunDriverCall([&](CallScope& call) { *priority = call.stream(hStream).priority; });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return RunDriverCall([&](CallScope& call) { call->streams.Destroy(hStream); });
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long* streamId) {
  if (!are_checks_enabled.load(kRelaxed)) {
    *streamId = reinterpret_cast<std::uintptr_t>(hStream);
    return CUDA_SUCCESS;
  }
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::stream_queries);
    const Stream& stream = call.stream(hStream);
    if (stream.IsCapturing()) {
      call->streams.Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                               "cuStreamGetId");
    }
    *streamId = stream.queue;
  });
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext* pctx) {
  return RunDriverCall([&](CallScope& call) {
    const Stream& stream = call.stream(hStream);
    *pctx = GetContextHandle(stream.device, stream.green_context);
  });
}

// If Config::checks is false, launches are not tracked, so every stream reports pending work.
CUresult cuStreamQuery(CUstream hStream) {
  if (!are_checks_enabled.load(kRelaxed)) return CUDA_ERROR_NOT_READY;
  return RunDriverCall([&](CallScope& call) {
    call.RequireAllowedDuringCapture("cuStreamQuery");
    return ToQueryResult(call.QuerySyncPoint(call->streams.GetSyncPoint(call.stream(hStream))));
  });
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::host_syncs);
    call.RequireAllowedDuringCapture("cuStreamSynchronize");
    const SyncPoint sync_point = call->streams.GetSyncPoint(call.stream(hStream));
    call.WaitForSyncPoints({&sync_point, 1});
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags) {
  if (!are_checks_enabled.load(kRelaxed) || Flags == CU_EVENT_WAIT_EXTERNAL) return CUDA_SUCCESS;
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::stream_waits);
    call->streams.WaitEvent(call.stream(hStream), call.event(hEvent));
  });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned int /*Flags*/) {
  return RunDriverCall(
      [&](CallScope& call) { *phEvent = call->streams.CreateEvent(call.device()); });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return RunDriverCall([&](CallScope& call) { call->streams.DestroyEvent(hEvent); });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  if (!are_checks_enabled.load(kRelaxed)) {
    GetCompletionTick(hEvent).store(clock_ticks.load(kRelaxed) + unchecked_lag.load(kRelaxed),
                                    kRelaxed);
    return CUDA_SUCCESS;
  }
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::event_records);
    call->streams.RecordEvent(call.event(hEvent), call.stream(hStream));
  });
}

CUresult cuCtxRecordEvent(CUcontext hCtx, CUevent hEvent) {
  if (!are_checks_enabled.load(kRelaxed)) return cuEventRecord(hEvent, nullptr);
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::event_records);
    Require(GetGreenContextNumber(hCtx) == 0, CUDA_ERROR_NOT_SUPPORTED);
    call->streams.RecordContextEvent(call.event(hEvent), GetContextDevice(hCtx));
  });
}

CUresult cuEventQuery(CUevent hEvent) {
  if (!are_checks_enabled.load(kRelaxed)) {
    return ToQueryResult(GetCompletionTick(hEvent).load(kRelaxed) <= clock_ticks.load(kRelaxed));
  }
  return RunDriverCall([&](CallScope& call) {
    call.RequireAllowedDuringCapture("cuEventQuery");
    const std::optional<SyncPoint> sync_point = call->streams.GetSyncPoint(call.event(hEvent));
    return ToQueryResult(!sync_point || call.QuerySyncPoint(*sync_point));
  });
}

CUresult cuEventSynchronize(CUevent hEvent) {
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::host_syncs);
    call.RequireAllowedDuringCapture("cuEventSynchronize");
    const std::optional<SyncPoint> sync_point = call->streams.GetSyncPoint(call.event(hEvent));
    call.WaitForSyncPoints(sync_point ? std::span(&*sync_point, 1) : std::span<const SyncPoint>());
  });
}

CUresult cuEventElapsedTime(float* pMilliseconds, CUevent hStart, CUevent hEnd) {
  return RunDriverCall([&](CallScope& call) {
    const Event& end = call.event(hEnd);
    Require(!end.sync_point || call->scheduler.Poll(*end.sync_point), CUDA_ERROR_NOT_READY);
    *pMilliseconds =
        static_cast<float>((end.microseconds - call.event(hStart).microseconds) / 1000);
  });
}

#ifdef cuEventElapsedTime
// Programs built with older headers link to the unversioned symbol.
CUresult GetElapsedTime(float* milliseconds, CUevent start,
                        CUevent end) __asm__("cuEventElapsedTime");
CUresult GetElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
#endif

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread.capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  if (!are_checks_enabled.load(kRelaxed)) {
    *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  }
  return RunDriverCall([&](CallScope& call) {
    call.IncrementCounter(&Counts::stream_queries);
    *captureStatus = GetCaptureStatus(call, call.stream(hStream));
  });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream hStream, CUstreamCaptureStatus* captureStatus_out,
                                   cuuint64_t* id_out, CUgraph* graph_out,
                                   const CUgraphNode** /*dependencies_out*/,
                                   size_t* /*numDependencies_out*/) {
  return RunDriverCall([&](CallScope& call) {
    const Stream& stream = call.stream(hStream);
    *captureStatus_out = GetCaptureStatus(call, stream);
    if (*captureStatus_out != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id_out != nullptr) *id_out = stream.capture->id;
    if (graph_out != nullptr) *graph_out = reinterpret_cast<CUgraph>(stream.capture->graph);
  });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  return RunDriverCall([&](CallScope& call) {
    const auto graph = std::make_shared<Graph>();
    call->streams.BeginCapture(call.stream(hStream), mode, *graph);
    AddGraph<CUgraph>(call, graph);
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return RunDriverCall([&](CallScope& call) {
    const Capture& capture = call->streams.EndCapture(call.stream(hStream));
    const bool has_failed = capture.is_invalidated || capture.is_unjoined;
    *phGraph = has_failed ? nullptr : reinterpret_cast<CUgraph>(capture.graph);
    if (has_failed) call->graphs.erase(capture.graph);
    Require(!capture.is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    Require(!capture.is_unjoined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  });
}

// The CUDA 11.3 signature, by its symbol: CUDA 13's header declares only the next one. Graph nodes
// have no handles here, so only an empty `dependencies` is supported.
CUresult UpdateCaptureDependencies(CUstream handle, CUgraphNode* dependencies, size_t count,
                                   unsigned flags) __asm__("cuStreamUpdateCaptureDependencies");
CUresult UpdateCaptureDependencies(CUstream handle, CUgraphNode* /*dependencies*/, size_t count,
                                   unsigned flags) {
  return RunDriverCall([&](CallScope& call) {
    Stream& stream = call.stream(handle);
    Require(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    Require(stream.IsCapturing(), CUDA_ERROR_ILLEGAL_STATE);
    Require(!stream.capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    Require(count == 0, CUDA_ERROR_NOT_SUPPORTED);
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) Streams::ClearCaptureDependencies(stream);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph,
                                     unsigned long long /*flags*/) {
  return RunDriverCall([&](CallScope& call) {
    *phGraphExec = AddGraph<CUgraphExec>(call, std::make_shared<Graph>(*FindGraph(call, hGraph)));
  });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  return RunDriverCall([&](CallScope& call) {
    call->streams.Launch(call.stream(hStream), FindGraph(call, hGraphExec));
  });
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode* nodes, size_t* numNodes) {
  return RunDriverCall([&](CallScope& call) {
    Require(nodes == nullptr, CUDA_ERROR_NOT_SUPPORTED);
    *numNodes = FindGraph(call, hGraph)->kernels.size();
  });
}

CUresult cuGraphDestroy(CUgraph hGraph) { return DestroyGraph(hGraph); }
CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return DestroyGraph(hGraphExec); }

CUresult cuUserObjectCreate(CUuserObject* object_out, void* ptr, CUhostFn destroy,
                            unsigned int initialRefcount, unsigned int flags) {
  return RunDriverCall([&](CallScope& call) {
    Require(initialRefcount > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    const auto object = std::make_shared<std::shared_ptr<void>>(ptr, destroy);
    call->user_objects[object.get()].assign(initialRefcount, object);
    *object_out = reinterpret_cast<CUuserObject>(object.get());
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned int count) {
  return RunDriverCall(
      [&](CallScope& call) { AcquireReferences(call, object, count, /*should_move=*/true); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count,
                                 unsigned int flags) {
  return RunDriverCall([&](CallScope& call) {
    auto& graph_references = FindGraph(call, graph)->user_objects;
    const auto references =
        AcquireReferences(call, object, count, flags == CU_GRAPH_USER_OBJECT_MOVE);
    graph_references.insert(graph_references.end(), references.begin(), references.end());
  });
}

}  // extern "C"
}  // namespace millpond::emulator
