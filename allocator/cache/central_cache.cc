// The program's calls, other than those that the fast path serves.
#include "allocator/cache/central_cache.h"

#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"

namespace millpond::internal {
namespace {

Event MakeBlockEvent(Event::Kind kind, const Block& block, CUstream stream) {
  return {.kind = kind,
          .address = block.address,
          .bytes = block.requested(),
          .stream = stream,
          .client = Client::FromNumber(block.client),
          .is_on_host = block.category == SizeCategory::kOverflow};
}

}  // namespace

CentralCache::CentralCache(const Context& context, Memory memory, CaptureTracker& captures,
                           EventDispatcher& events, std::function<void()> on_new_capture)
    : streams_(context, heap_, captures),
      uses_(heap_, streams_, captures),
      context_(context),
      is_host_(memory == Memory::kPinnedHost),
      captures_(captures),
      events_(events),
      on_new_capture_(std::move(on_new_capture)) {}

void CentralCache::YieldLock() {
  const SpinLockReleaser unlock(lock_);
  std::this_thread::sleep_for(kLockHandoffDuration);
}

CentralCache::StreamCall CentralCache::LookUpStream(CUstream handle) {
  if (StreamState* stream = streams_.FindAttached(handle)) return {*stream};
  return QueryStream(handle);
}

CentralCache::StreamCall CentralCache::QueryStream(CUstream handle) {
  StreamIdentity identity;
  {
    const SpinLockReleaser unlock(lock_);
    identity = IdentifyStream(context_, handle);
  }
  StreamState& stream = streams_.Find(identity);
  if (!identity.is_capturing) {
    streams_.ClearCaptureState(stream);
    return {stream};
  }
  Capture capture =
      captures_.RegisterCapture(handle, stream.graph_pool, stream.announcement_count > 0);
  if (std::exchange(latest_capture_id_, capture.id) != capture.id) {
    const StreamStateRef reference(stream);
    const SpinLockReleaser unlock(lock_);
    on_new_capture_();
  }
  return {stream, std::move(capture)};
}

void CentralCache::RequireAccess(const StreamState& stream) {
  if (stream.context == &context_ || is_host_ || std::ranges::count(peers_, stream.context) > 0) {
    return;
  }
  ThrowInvalidArgument(absl::StrFormat(
      "Stream %p is on GPU %d, but this pool serves GPU %d. Use that device's pool, or call "
      "EnablePeerAccess.",
      stream.handle, stream.context->device(), context_.device()));
}

Capture CentralCache::GetCapture(CUstream handle) {
  const SpinLockHolder lock(lock_);
  StreamCall call = LookUpStream(handle);
  RequireAccess(call.stream);
  return std::move(call.capture);
}

void CentralCache::AddPeer(Device peer) {
  const SpinLockHolder lock(lock_);
  peers_.push_back(&streams_.contexts().GetForDevice(peer.ordinal()));
}

// Returns the state whose free list serves the request.
StreamState& CentralCache::SelectOwner(const AllocationRequest& request, const StreamCall& call) {
  RequireAccess(call.stream);
  if (is_host_ || request.is_for_any_stream) return streams_.host();
  if (request.private_pool == nullptr) {
    return call.capture ? streams_.FindInGraphPool(call.capture.graph_pool, request.stream)
                        : call.stream;
  }
  if (call.stream.context != &context_) {
    ThrowInvalidArgument("A private pool serves only the streams of its own device.");
  }
  return streams_.FindInGraphPool(*request.private_pool, request.stream);
}

void* CentralCache::Allocate(const AllocationRequest& request,
                             absl::FunctionRef<void*(CacheMiss&)> on_miss) {
  const SpinLockHolder lock(lock_);
  const StreamCall call = LookUpStream(request.stream);
  if (request.stream == CU_STREAM_LEGACY && !request.is_for_any_stream) {
    StreamRegistry::MarkThreadAsLegacyStreamUser();
  }
  if (call.stream.handle == CU_STREAM_PER_THREAD && !call.capture) {
    // Another thread may have freed a block that this stream uses.
    streams_.RecordEventIfNeeded(call.stream, kEventAfterFree);
  }
  StreamState& owner = SelectOwner(request, call);
  const StreamStateRef reference(owner);
  const auto synchronize = [this] {
    const DriverScope scope(context_);
    SynchronizeContext(/*is_forced=*/false);
  };
  if (!request.is_optional && streams_.TakeContextSyncRequest()) {
    const SpinLockReleaser unlock(lock_);
    synchronize();
  }
  RecordRequestedContextEvent();

  const TagIndex tag = SelectTag();
  const SizeCategory category = GetTaggedCategory(tag, GetSizeCategory(request.bytes));
  void* pointer = nullptr;
  if (request.address) {
    pointer = AllocateAt(*request.address, request.bytes, owner);
  } else if (!request.sharing && CanReuseLocked(request.bytes)) {
    pointer = AllocateBestFit(owner, category, request.bytes);
  }
  if (pointer == nullptr) {
    ++counters_.misses;
    int& miss_count = ++tags_[tag].miss_count;
    const absl::Cleanup end_miss = [&miss_count] { --miss_count; };
    const bool should_synchronize = !request.is_optional && ShouldSynchronizeOnMiss(request, owner);
    const SpinLockReleaser unlock(lock_);
    if (should_synchronize) synchronize();
    CacheMiss miss{.stream = owner,
                   .bytes = request.bytes,
                   .is_capturing = static_cast<bool>(call.capture),
                   .category = category};
    pointer = on_miss(miss);
  }
  if (pointer != nullptr) FinishAllocation(pointer, request, owner, call.capture);
  return pointer;
}

bool CentralCache::ShouldSynchronizeOnMiss(const AllocationRequest& request,
                                           const StreamState& stream) {
  const std::size_t free_bytes = SaturatingSubtract(reserved_bytes(), allocated_bytes());
  // Each of these frees replaces a cudaFree, which would have synchronized.
  if (request.is_for_any_stream && streams_.HasDeviceWideFrees() && free_bytes >= request.bytes) {
    return true;
  }
  if (options_.allow_unrecorded_uses) {
    // Without context-wide events, alias mappings and stream states would accumulate.
    return !ContextEvents::AreSupported() && counters_.misses % kMissesPerContextSync == 0;
  }
  // Destroyed private pools and streams must not keep more than the job has ever needed.
  const std::size_t max_unreachable_bytes = std::max(peak_demand(), kMinUnreachableBytesForSync);
  if (free_bytes < max_unreachable_bytes) return false;
  std::size_t unreachable_bytes = 0;
  for (const StreamState* other : streams_.active()) {
    if (other != &stream && streams_.RequiresContextSync(*other)) {
      unreachable_bytes += CountFreeBytes(*other);
    }
  }
  return unreachable_bytes >= max_unreachable_bytes;
}

void CentralCache::FinishAllocation(void* pointer, const AllocationRequest& request,
                                    StreamState& owner, const Capture& capture) {
  if (request.client) ChargeClient(pointer, request.client);
  if (owner.IsStream() && !is_fast_path_disabled_) return;
  const BlockId id = FindAllocated(pointer);
  heap_[id].stream = request.stream;
  if (owner.IsPrivate()) {
    uses_.BindStream(id, owner);
  } else if (capture) {
    uses_.Add(id, capture, StreamUseTracker::InCapture::kAllocated);
  }
  events_.RecordEvent(MakeBlockEvent(Event::Kind::kAllocate, heap_[id], request.stream));
  if (is_host_) AddCurrentDeviceUse(pointer, request.stream);
}

// To a pool a default stream is that of its device, but to CUDA it is that of the current device.
void CentralCache::AddCurrentDeviceUse(void* pointer, CUstream handle) {
  if (!IsDefaultStream(handle)) return;
  StreamState& legacy = streams_.FindLegacyOfCurrentDevice();
  if (&legacy != &streams_.legacy()) uses_.Add(FindAllocated(pointer), legacy);
}

bool CentralCache::Free(void* pointer, CUstream handle) {
  const SpinLockHolder lock(lock_);
  const StreamCall call = LookUpStream(handle);
  StreamState& stream = call.stream;
  if (is_host_) {
    const StreamStateRef reference(stream);
    AddCurrentDeviceUse(pointer, handle);
  }
  BlockId& link = FindAllocated(pointer);
  const Event event = MakeBlockEvent(Event::Kind::kFree, heap_[link], handle);
  if (call.capture) {
    FreeInCapture(pointer, stream, call.capture);
  } else if (stream.IsAttached()) {
    FreeOnAttachedStream(link, stream);
  } else {
    // An unattached stream may be destroyed after this call, so its event is recorded now.
    const StreamPosition freed = stream.GetPosition();
    streams_.RecordEvent(stream, kEventAtFree);
    FreeWithStreamUses(link, &stream, freed);
  }
  FinishFree(event);
  return static_cast<bool>(call.capture);
}

// `stream` is null in a capture, where no event can be recorded for `freed`.
void CentralCache::FreeWithStreamUses(BlockId& link, StreamState* stream, StreamPosition freed) {
  const BlockId id = link;
  const bool has_use_record = heap_[id].has_use_record;
  const SizeCategory category = heap_[id].category;
  if (has_use_record) uses_.RecordUseEvents(id, stream);
  SetOffDevice(heap_[id], false);
  UnmarkAllocated(link);
  const bool is_pending = has_use_record && uses_.Defer(id, freed);
  if (is_pending && (hits_until_collect_ == 0 || collect_interval_ > kMinCollectInterval)) {
    hits_until_collect_ = collect_interval_ = kMinCollectInterval;
  }
  const std::size_t size = is_pending ? heap_[id].size : InsertFreedBlock(id, freed);
  if (competing_free_count_ == 0 || stream == nullptr || IsSmall(category)) return;
  --competing_free_count_;
  if (size < reserved_bytes() / kEventAtFreeDivisor || !stream->IsAttached() ||
      !streams_.BenefitsFromStreamEvents(*stream)) {
    return;
  }
  try {
    streams_.RecordEventIfNeeded(*stream, kEventAtFree);
  } catch (const Error&) {
    // The block is freed. A later miss records the event, or reports the same error.
  }
}

void CentralCache::FreeInCapture(void* pointer, StreamState& stream, const Capture& capture) {
  // Adding a state may recycle others and move the block records.
  const StreamStateRef reference(stream);
  StreamState& graph = streams_.FindInGraphPool(capture.graph_pool, stream.handle);
  BlockId& link = FindAllocated(pointer);
  const BlockId id = link;
  // No event can cover the work before the capture until the capture has ended.
  const StreamPosition before_capture =
      uses_.WasAllocatedIn(id, capture) ? StreamPosition{} : stream.GetPosition();
  if (uses_.Recycle(id, capture)) {
    UnmarkAllocated(link);
    heap_.InsertFreeBlock(id, graph.free_list, graph.timeline.IssueSequence(),
                          /*coalesces_shared=*/false);
  } else {
    uses_.Add(id, capture, StreamUseTracker::InCapture::kFreed);
    FreeWithStreamUses(link, nullptr, before_capture);
  }
}

void CentralCache::Bind(void* pointer, CUstream handle) {
  if (is_host_) ThrowInvalidArgument("Only device memory can be bound to a stream.");
  const SpinLockHolder lock(lock_);
  StreamState& stream = LookUpStream(handle).stream;
  const BlockId id = FindAllocated(pointer);
  if (uses_.FindBoundStream(id) != nullptr) {
    ThrowInvalidArgument("The block is already bound to a stream, or belongs to a private pool.");
  }
  uses_.BindStream(id, stream);
}

void CentralCache::FreeBound(void* pointer) {
  const SpinLockHolder lock(lock_);
  BlockId& link = FindAllocated(pointer);
  StreamState* stream = uses_.FindBoundStream(link);
  if (stream == nullptr) {
    ThrowInvalidArgument("This block is not bound to a stream, so its free must name one.");
  }
  const Block& block = heap_[link];
  const Event event =
      MakeBlockEvent(Event::Kind::kFree, block,
                     stream->IsStream() ? stream->handle : static_cast<CUstream>(block.stream));
  FreeWithStreamUses(link, stream, stream->GetPosition());
  FinishFree(event);
}

bool CentralCache::DoesContextCoverAllUses() {
  const SpinLockHolder lock(lock_);
  return !is_host_ && peers_.empty() && !captures_.HasKnownCapture();
}

void CentralCache::FreeAfterDevice(void* pointer, bool records_context_event) {
  if (is_host_) {
    ThrowInvalidArgument("Any device may use pinned memory, so its free must name a stream.");
  }
  const SpinLockHolder lock(lock_);
  StreamState& device_wide = streams_.FindDeviceWide();
  BlockId& link = FindAllocated(pointer);
  const Event event = MakeBlockEvent(Event::Kind::kFree, heap_[link], CU_STREAM_LEGACY);
  FreeWithStreamUses(link, &device_wide, device_wide.GetPosition());
  if (records_context_event) TryRecordContextEvent();
  FinishFree(event);
}

void CentralCache::FinishFree(const Event& event) {
  events_.RecordEvent(event);
  RecordRequestedContextEvent();
}

void CentralCache::RecordRequestedContextEvent() {
  if (!std::exchange(is_context_event_requested_, false)) return;
  UpdateFastPathLocked();
  TryRecordContextEvent();
}

void CentralCache::TryRecordContextEvent() {
  try {
    const DriverScope scope(context_);
    streams_.PollContextEvents(nullptr);
  } catch (const Error&) {
    // The caller's operation does not depend on the event. A later miss reports the same error.
  }
}

void CentralCache::RecordUse(void* pointer, CUstream handle) {
  const SpinLockHolder lock(lock_);
  const StreamCall call = LookUpStream(handle);
  const BlockId id = FindAllocated(pointer);
  if (call.capture) {
    uses_.Add(id, call.capture, StreamUseTracker::InCapture::kUsed);
  } else {
    uses_.Add(id, call.stream);
  }
  AddCurrentDeviceUse(pointer, handle);
  events_.RecordEvent(MakeBlockEvent(Event::Kind::kUse, heap_[id], handle));
}

StreamState& CentralCache::Attach(CUstream handle) {
  if (handle == CU_STREAM_PER_THREAD) {
    ThrowInvalidArgument(
        "The per-thread default stream cannot be attached, because only its own thread can record "
        "an event on it. Use it unattached, or create a stream.");
  }
  const SpinLockHolder lock(lock_);
  const StreamCall call = LookUpStream(handle);
  if (call.capture) ThrowInvalidArgument("A stream cannot be attached while it is capturing.");
  RequireAccess(call.stream);
  streams_.Attach(call.stream);
  return call.stream;
}

void CentralCache::Detach(StreamState& stream) {
  const SpinLockHolder lock(lock_);
  streams_.Detach(stream);
}

StreamState& CentralCache::BeginCapture(CUstream handle,
                                        const std::shared_ptr<GraphPoolState>& graph_pool) {
  if (handle == CU_STREAM_LEGACY) {
    ThrowInvalidArgument("CUDA cannot capture the legacy default stream.");
  }
  const DriverScope scope(context_);
  on_new_capture_();
  const SpinLockHolder lock(lock_);
  // The capture may be open already, so even an attached stream is queried.
  const StreamCall call = QueryStream(handle);
  if (graph_pool != nullptr && graph_pool->announcement_count == 0 &&
      !graph_pool->IsUnreferenced() && !call.capture) {
    const StreamStateRef reference(call.stream);
    MergeGraphPoolBlocks(graph_pool, handle);
  }
  streams_.BeginCapture(call.stream, graph_pool);
  {
    const SpinLockReleaser unlock(lock_);
    captures_.WaitForContextOperations();
  }
  return call.stream;
}

void CentralCache::EndCapture(StreamState& stream) {
  const SpinLockHolder lock(lock_);
  streams_.EndCapture(stream);
}

// Gives the next capture on `handle` all blocks that the pool's earlier graphs have freed.
void CentralCache::MergeGraphPoolBlocks(const std::shared_ptr<GraphPoolState>& graph_pool,
                                        CUstream handle) {
  streams_.Poll(nullptr, PollReason::kMiss);
  StreamState& target = streams_.FindInGraphPool(graph_pool, handle);
  std::vector<BlockId> taken = uses_.Recycle(*graph_pool);
  for (const StreamState* stream : streams_.ListGraphPoolStreams()) {
    if (stream->graph_pool != graph_pool || stream == &target) continue;
    for (const BlockId id : ListFreeIds(*stream)) {
      taken.push_back(heap_.TakeFront(id, heap_[id].size));
    }
  }
  for (const BlockId id : taken) {
    heap_.InsertFreeBlock(id, target.free_list, target.timeline.IssueSequence(),
                          /*coalesces_shared=*/false);
  }
}

void CentralCache::Configure(const Options& options, std::size_t max_reserved_bytes) {
  const SpinLockHolder lock(lock_);
  options_ = options;
  if (options.host_overflow > 0) heap_.AddCategory(SizeCategory::kOverflow);
  streams_.AllowUnrecordedUses(options.allow_unrecorded_uses);
  max_reserved_bytes_ = max_reserved_bytes;
  is_over_limit_ = reserved_bytes() > max_reserved_bytes;
  UpdateFastPathLocked();
}

void CentralCache::UpdateFastPath() {
  const SpinLockHolder lock(lock_);
  UpdateFastPathLocked();
}

void CentralCache::UpdateFastPathLocked() {
  is_fast_path_disabled_ = is_host_ || options_.debug || events_.has_per_call_listeners() ||
                           is_over_limit() || is_context_event_requested_ || !tag_scopes_.empty() ||
                           tags_[kUntagged].is_suspended;
}

void CentralCache::StartRecording(const std::shared_ptr<TraceRecorder>& recorder) {
  const SpinLockHolder lock(lock_);
  for (const BlockInfo& block : ListBlocks()) {
    if (block.state != BlockState::kLive) continue;
    recorder->RecordEvent({.address = block.address,
                           .bytes = block.requested,
                           .stream = block.stream,
                           .client = block.client});
  }
  events_.Add(recorder);
  UpdateFastPathLocked();
}

}  // namespace millpond::internal
