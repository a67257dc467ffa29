#include "allocator/streams/capture_tracker.h"

#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "millpond/error.h"

namespace millpond::internal {
namespace {

// Runs on a driver thread, where CUDA calls are forbidden.
void OnGraphDestroyed(void* reference) {
  const std::unique_ptr<std::shared_ptr<GraphPoolState>> graph_pool(
      static_cast<std::shared_ptr<GraphPoolState>*>(reference));
  if (*graph_pool != nullptr) --(*graph_pool)->graph_count;
}

void RetainForGraphLifetime(CUgraph graph, const std::shared_ptr<GraphPoolState>& graph_pool) {
  auto reference = std::make_unique<std::shared_ptr<GraphPoolState>>(graph_pool);
  CUuserObject object = nullptr;
  Check(Cuda().UserObjectCreate(&object, reference.get(), OnGraphDestroyed, 1,
                                CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "cuUserObjectCreate");
  std::shared_ptr<GraphPoolState>& owned_by_object = *reference.release();
  ++graph_pool->graph_count;
  const CUresult result = Cuda().GraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) {
    // cuUserObjectRelease may fail too, so the count must not depend on the destructor.
    --std::exchange(owned_by_object, nullptr)->graph_count;
    Cuda().UserObjectRelease(object, 1);
  }
  Check(result, "cuGraphRetainUserObject");
}

}  // namespace

std::atomic<bool>& AreAllCapturesAnnounced() {
  static std::atomic<bool> are_announced = false;
  return are_announced;
}

void GraphUsers::Add(const Capture& capture) {
  if (!capture) return;
  // A long-lived block may be used by any number of successive graphs.
  std::erase_if(graph_pools_, [&](const auto& entry) {
    return entry == capture.graph_pool || entry->IsUnreferenced();
  });
  graph_pools_.push_back(capture.graph_pool);
}

// Destroying a stream that is part of an open capture would invalidate that capture.
CaptureTracker::~CaptureTracker() {
  try {
    if (IsCudaUsable() && !HasOpenObservedCapture()) return;
  } catch (const Error&) {
    // After a sticky error the streams are destroyed with the context.
  }
  for (auto& [id, stream] : observer_streams_) std::ignore = stream.release();
}

Capture CaptureTracker::RegisterCapture(CUstream handle,
                                        const std::shared_ptr<GraphPoolState>& shared,
                                        bool is_announced) {
  const DriverScope scope(context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  Check(Cuda().StreamGetCaptureInfo(handle, &status, &id, &graph, nullptr, nullptr),
        "cuStreamGetCaptureInfo");
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {std::make_shared<GraphPoolState>()};

  const MutexLock lock(mutex_);
  const std::pair<std::uint64_t, const GraphPoolState*> key(id, shared.get());
  if (!graph_pools_.contains(key)) {
    absl::erase_if(graph_pools_, [](const auto& entry) { return entry.second->IsUnreferenced(); });
    const std::shared_ptr<GraphPoolState> graph_pool =
        shared != nullptr ? shared : std::make_shared<GraphPoolState>();
    RemoveEndedCaptures();
    RetainForGraphLifetime(graph, graph_pool);
    graph_pools_[key] = graph_pool;
  }
  if (!is_announced && !observer_streams_.contains(id)) ObserveCapture(handle, id);
  return {graph_pools_[key], id};
}

// A fork and a join with no work between them, which adds no node to the graph.
void CaptureTracker::ObserveCapture(CUstream handle, std::uint64_t id) {
  CUcontext stream_context = nullptr;
  Check(GetStreamContext(handle, &stream_context), "cuStreamGetCtx");
  // Waiting for this context does not affect a capture in another.
  if (stream_context != context_.handle()) return;
  CUevent event = nullptr;
  Check(Cuda().EventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  const absl::Cleanup destroy_event = [event] { Cuda().EventDestroy(event); };
  OwnedStream observer = CreateStream(CU_STREAM_NON_BLOCKING);
  Check(Cuda().EventRecord(event, handle), "cuEventRecord");
  Check(Cuda().StreamWaitEvent(observer.get(), event, 0), "cuStreamWaitEvent");
  CUstream forked = (observer_streams_[id] = std::move(observer)).get();
  Check(Cuda().EventRecord(event, forked), "cuEventRecord");
  Check(Cuda().StreamWaitEvent(handle, event, 0), "cuStreamWaitEvent");
}

bool CaptureTracker::HasOpenObservedCapture() {
  const MutexLock lock(mutex_);
  return RemoveEndedCaptures();
}

bool CaptureTracker::RemoveEndedCaptures() {
  if (observer_streams_.empty()) return false;
  const DriverScope scope(context_);
  absl::erase_if(observer_streams_,
                 [this](const auto& entry) { return !IsCapturing(context_, entry.second.get()); });
  return !observer_streams_.empty();
}

bool CaptureTracker::MayBeCapturing() {
  return HasKnownCapture() || IsCapturing(context_, CU_STREAM_LEGACY);
}

void CaptureTracker::WaitForContextOperations() {
  while (const int count = context_operation_count_) context_operation_count_.wait(count);
}

bool CaptureTracker::HasLiveGraphs() {
  const MutexLock lock(mutex_);
  return announcement_count_ > 0 || private_pool_count_ > 0 ||
         std::ranges::any_of(graph_pools_,
                             [](const auto& entry) { return !entry.second->IsUnreferenced(); });
}

// This and an announcement each increment their own counter before they read the other's, so at
// least one of them sees the other.
NoCaptureScope::NoCaptureScope(CaptureTracker& captures) {
  if (captures.MayBeCapturing()) return;
  captures_ = &captures;
  ++captures.context_operation_count_;
  if (captures.announcement_count_ > 0) Release();
}

void NoCaptureScope::Release() {
  if (CaptureTracker* captures = std::exchange(captures_, nullptr)) {
    if (--captures->context_operation_count_ == 0) captures->context_operation_count_.notify_all();
  }
}

}  // namespace millpond::internal
