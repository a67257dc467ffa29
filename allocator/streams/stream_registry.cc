#include "allocator/streams/stream_registry.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "millpond/error.h"

namespace millpond::internal {
namespace {

thread_local bool is_legacy_stream_user = false;

}  // namespace

StreamRegistry::StreamRegistry(const Context& context, Heap& heap, CaptureTracker& captures)
    : context_(context), heap_(heap), captures_(captures) {
  Attach(Add(CU_STREAM_LEGACY, context));
  streams_.push_back(std::make_unique<StreamState>(heap_.AddFreeList()));
  device_wide_pool_->private_id = std::numeric_limits<std::uint64_t>::max();
}

StreamState* StreamRegistry::LookUpAttached(CUstream handle) {
  const auto found = attached_.find(handle);
  latest_handle_ = handle;
  return latest_ = found != attached_.end() ? found->second : nullptr;
}

StreamState& StreamRegistry::Find(const StreamIdentity& identity) {
  if (identity.is_capturing && identity.handle != CU_STREAM_PER_THREAD) {
    // If the driver has reused the handle, this is the destroyed stream's state. Its blocks then
    // need a context-wide wait, which is slow but safe.
    const auto found = by_handle_.find(identity.handle);
    return found != by_handle_.end() ? *found->second : Add(identity.handle, context_);
  }
  const StreamKey key = identity.is_capturing ? GetThreadKey() : identity.key;
  if (latest_found_ != nullptr && latest_found_->key == key) return *latest_found_;
  if (const auto found = by_key_.find(key); found != by_key_.end())
    return *(latest_found_ = found->second);
  return AddKeyed(key, identity.handle, contexts_.GetForStream(identity.handle));
}

StreamState& StreamRegistry::FindLegacyOfCurrentDevice() {
  const Context& context = contexts_.GetForThisThread();
  if (&context == &context_) return legacy();
  // Thread keys count up from 1, and these count down from the maximum.
  const StreamKey key(~static_cast<std::uint64_t>(context.device()), true);
  if (const auto found = by_key_.find(key); found != by_key_.end()) return *found->second;
  return AddKeyed(key, CU_STREAM_LEGACY, context);
}

StreamState& StreamRegistry::AddKeyed(StreamKey key, CUstream handle, const Context& context) {
  StreamState& stream = Add(handle, context);
  stream.key = key;
  return *(by_key_[key] = &stream);
}

StreamState& StreamRegistry::FindInGraphPool(const std::shared_ptr<GraphPoolState>& graph_pool,
                                             CUstream handle) {
  const GraphPoolStreamKey key(graph_pool.get(), handle, GetThreadKeyOf(handle));
  if (const auto found = by_graph_pool_.find(key); found != by_graph_pool_.end())
    return *found->second;
  StreamState& stream = Add(nullptr, context_);
  stream.graph_pool = graph_pool;
  stream.graph_pool_key = key;
  return *(by_graph_pool_[key] = &stream);
}

bool StreamRegistry::HasDeviceWideFrees() const {
  const auto found = by_graph_pool_.find({device_wide_pool_.get(), nullptr, {}});
  return found != by_graph_pool_.end() && !found->second->timeline.IsIdle();
}

void StreamRegistry::DestroyEvents() {
  context_events_.DestroyEvents();
  for (const std::unique_ptr<StreamState>& stream : streams_) {
    stream->timeline.SetContextEventSequence(0);
    if (stream->context == &context_) stream->timeline.DestroyEvents();
  }
}

std::vector<StreamState*> StreamRegistry::ListGraphPoolStreams() const {
  std::vector<StreamState*> streams;
  for (const auto& [key, stream] : by_graph_pool_) streams.push_back(stream);
  return streams;
}

// A state is recycled only within its context, since a thread that holds no lock may be waiting on
// its events.
StreamState& StreamRegistry::Add(CUstream handle, const Context& context) {
  std::vector<StreamState*>& unused = recycled_[&context];
  if (unused.empty() && active_.size() >= next_sweep_count_) {
    const DriverScope scope(context_);
    Poll(nullptr, PollReason::kMiss);
    for (const SizeCategory category : heap_.categories()) MoveCompletedBlocks(category, nullptr);
    next_sweep_count_ = std::max(kMinSweepCount, active_.size() * 3 / 2);
    const auto requires_context_sync = [this](const StreamState* stream) {
      return !stream->IsAttached() && RequiresContextSync(*stream);
    };
    is_context_sync_requested_ =
        std::cmp_greater(std::ranges::count_if(active_, requires_context_sync), kMinSweepCount / 2);
  }
  if (unused.empty()) {
    if (heap_.free_list_count() > std::numeric_limits<std::uint16_t>::max()) {
      throw Error(ErrorCode::kInvalidArgument,
                  "A pool supports at most 65,000 streams at the same time.");
    }
    unused.push_back(
        streams_.emplace_back(std::make_unique<StreamState>(heap_.AddFreeList())).get());
  }
  StreamState& stream = *active_.emplace_back(unused.back());
  unused.pop_back();
  stream.handle = handle;
  stream.context = &context;
  by_handle_[handle] = &stream;
  return stream;
}

// Sequence numbers keep increasing when a state is recycled, so old positions stay completed.
bool StreamRegistry::TryRecycle(StreamState& stream) {
  if (stream.attachment_count > 0 || stream.reference_count > 0 || !stream.free_list.empty() ||
      !stream.timeline.IsIdle() || RequiresContextSync(stream)) {
    return false;
  }
  stream.timeline.MarkContextCompleted(stream.timeline.AdvanceSequence());
  if (stream.key) by_key_.erase(*stream.key);
  if (const auto last = by_handle_.find(stream.handle);
      last != by_handle_.end() && last->second == &stream) {
    by_handle_.erase(last);
  }
  stream.key.reset();
  stream.graph_pool.reset();
  stream.outlasts_announcement = false;
  if (const auto key = std::exchange(stream.graph_pool_key, std::nullopt))
    by_graph_pool_.erase(*key);
  stream.awaited_sequences.clear();
  recycled_[stream.context].push_back(&stream);
  return true;
}

void StreamRegistry::UpdateAttachedMap(StreamState& stream) {
  attachment_reporter_.ReportAttachment(stream.handle, stream.IsAttached());
  if (stream.IsAttached()) {
    attached_[stream.handle] = &stream;
  } else {
    attached_.erase(stream.handle);
  }
  latest_handle_ = CU_STREAM_LEGACY;
  latest_ = &legacy();
}

void StreamRegistry::Attach(StreamState& stream) {
  ++stream.attachment_count;
  UpdateAttachedMap(stream);
}

// The stream cannot be used after this change, and without an event its frees would need a context-
// wide wait.
void StreamRegistry::RecordEventBeforeChange(StreamState& stream, int& counter, int change) {
  try {
    if (stream.IsAttached()) RecordEventIfNeeded(stream, kEventAfterFree);
  } catch (const Error&) {
    // The change must take effect even without the event.
  }
  counter += change;
  UpdateAttachedMap(stream);
}

void StreamRegistry::Detach(StreamState& stream) {
  RecordEventBeforeChange(stream, stream.attachment_count, -1);
}

void StreamRegistry::BeginCapture(StreamState& stream,
                                  const std::shared_ptr<GraphPoolState>& shared) {
  if (stream.announcement_count > 0 && stream.graph_pool != shared) {
    throw Error(ErrorCode::kInvalidArgument,
                "A capture with another graph pool is already announced on this stream.");
  }
  // Neither the context nor the legacy stream can record an event during the capture.
  if (allows_unrecorded_uses_) PollContextEvents(nullptr);
  if (MayThreadUseLegacyStream()) RecordEventIfNeeded(legacy(), kEventAfterFree);
  if (shared != nullptr) ++shared->announcement_count;
  stream.graph_pool = shared;
  RecordEventBeforeChange(stream, stream.announcement_count, +1);
  ++stream.reference_count;
  captures_.AddAnnouncement();
}

void StreamRegistry::EndCapture(StreamState& stream) {
  if (stream.announcement_count == 1 && stream.attachment_count > 0) {
    // Frameworks end an announcement and begin another within one capture.
    try {
      stream.outlasts_announcement = true;
      stream.outlasts_announcement = IsCapturing(*stream.context, stream.handle);
      if (stream.outlasts_announcement)
        captures_.RegisterCapture(stream.handle, stream.graph_pool, /*is_announced=*/false);
    } catch (const Error&) {
      // The stream's next call queries its capture again, and reports the error.
    }
  }
  captures_.RemoveAnnouncement();
  --stream.reference_count;
  if (stream.graph_pool != nullptr) --stream.graph_pool->announcement_count;
  if (--stream.announcement_count == 0) stream.graph_pool.reset();
  if (stream.attachment_count > 0) UpdateAttachedMap(stream);
}

void StreamRegistry::ClearCaptureState(StreamState& stream) {
  if (std::exchange(stream.outlasts_announcement, false)) UpdateAttachedMap(stream);
}

void StreamRegistry::RecordEvent(StreamState& stream, WaitCost kind) {
  CUevent event = stream.timeline.GetNextEvent(*stream.context);
  Check(CallOnStream(*stream.context, stream.handle,
                     [&] { return Cuda().EventRecord(event, stream.handle); }),
        "cuEventRecord");
  stream.timeline.CommitEvent((kind == kEventAfterFree ? kEventAtFree : kNoWait) + ++event_count_);
}

void StreamRegistry::MarkThreadAsLegacyStreamUser() { is_legacy_stream_user = true; }

bool StreamRegistry::MayThreadUseLegacyStream() {
  return is_legacy_stream_user || AreAllCapturesAnnounced();
}

bool StreamRegistry::RunOutsideCapture(const StreamState& stream,
                                       absl::FunctionRef<void()> action) {
  std::optional<NoCaptureScope> no_capture;
  if (&stream == &legacy() ? !no_capture.emplace(captures_)
                           : IsCapturing(*stream.context, stream.handle)) {
    return false;
  }
  action();
  return true;
}

// A stream can join a capture unannounced, by waiting on an event.
bool StreamRegistry::IsAnyAttachedStreamCapturing() const {
  return std::ranges::any_of(attached_, [](const auto& entry) {
    return entry.first != CU_STREAM_LEGACY && IsCapturing(*entry.second->context, entry.first);
  });
}

void StreamRegistry::RecordEventIfNeeded(StreamState& stream, WaitCost kind) {
  if (stream.timeline.NeedsEvent()) RunOutsideCapture(stream, [&] { RecordEvent(stream, kind); });
}

bool StreamRegistry::RequiresContextSync(const StreamState& stream) const {
  if (MayHaveUnrecordedUses(stream)) return !stream.timeline.IsContextIdle();
  return stream.context == &context_ && stream.timeline.NeedsEvent() &&
         (stream.IsStream() ? !stream.IsAttached()
                            : stream.IsPrivate() && stream.graph_pool->IsUnreferenced());
}

bool StreamRegistry::NeedsContextEvent(const StreamState* except) const {
  return std::ranges::any_of(active_, [&](const StreamState* stream) {
    return stream != except && stream->timeline.NeedsContextEvent() && RequiresContextSync(*stream);
  });
}

void StreamRegistry::PollContextEvents(const StreamState* except) {
  if (NeedsContextEvent(except) && ContextEvents::AreSupported()) {
    if (const NoCaptureScope no_capture(captures_); no_capture && !IsAnyAttachedStreamCapturing()) {
      const std::vector<StreamPosition> positions = AdvanceAllSequences();
      context_events_.Record(context_, positions);
      for (const StreamPosition position : positions)
        GetStream(position.free_list_id).timeline.SetContextEventSequence(position.sequence);
    }
  }
  MarkContextCompleted(context_events_.TakeCompleted());
}

void StreamRegistry::MarkContextCompleted(std::span<const StreamPosition> positions) {
  for (const StreamPosition position : positions) {
    StreamState& stream = GetStream(position.free_list_id);
    stream.timeline.MarkContextCompleted(position.sequence);
    if (stream.context == &context_) stream.timeline.MarkCompleted(position.sequence);
  }
}

bool StreamRegistry::TryPollAttachedStream(StreamState& stream, PollReason reason) {
  const bool is_legacy = &stream == &legacy();
  const bool is_miss = reason == PollReason::kMiss || reason == PollReason::kMissAboveTarget;
  if (is_legacy && is_miss && !MayThreadUseLegacyStream()) return false;
  return RunOutsideCapture(stream, [&] {
    StreamTimeline& timeline = stream.timeline;
    if (CheckUnless(CUDA_ERROR_NOT_READY, Cuda().StreamQuery(stream.handle), "cuStreamQuery")) {
      timeline.MarkCompleted(timeline.AdvanceSequence());
      return;
    }
    timeline.Poll();
    if (!is_legacy || reason != PollReason::kMiss) RecordEvent(stream, kEventAfterFree);
  });
}

void StreamRegistry::Poll(const StreamState* except, PollReason reason) {
  if (allows_unrecorded_uses_ && reason != PollReason::kAutomaticRelease) {
    PollContextEvents(except);
  } else {
    MarkContextCompleted(context_events_.TakeCompleted());
  }
  for (StreamState* stream : active_) {
    StreamTimeline& timeline = stream->timeline;
    if (stream == except || timeline.IsIdle()) continue;
    if (!stream->IsStream()) {
      if (stream->graph_pool->IsUnreferenced() && !stream->IsPrivate())
        timeline.MarkCompleted(timeline.AdvanceSequence());
    } else if (!timeline.NeedsEvent() || !stream->IsAttached() ||
               !BenefitsFromStreamEvents(*stream) || !TryPollAttachedStream(*stream, reason)) {
      timeline.Poll();
    }
  }
}

void StreamRegistry::PollEvents() {
  for (StreamState* stream : active_) stream->timeline.Poll();
}

WaitCost StreamRegistry::GetWaitCost(StreamPosition position, const StreamState* user) {
  if (HasCompleted(position)) return kNoWait;
  if (user != nullptr) {
    if (position.free_list_id == user->free_list.id()) return kNoWait;
    const auto awaited_sequences = user->awaited_sequences.find(position.free_list_id);
    if (awaited_sequences != user->awaited_sequences.end() &&
        position.sequence <= awaited_sequences->second)
      return kNoWait;
  }
  const StreamTimeline::RecordedEvent* entry =
      GetStream(position.free_list_id).timeline.FindCoveringEvent(position.sequence);
  return entry != nullptr ? entry->wait_cost : kUnreachable;
}

std::vector<StreamPosition> StreamRegistry::FindNewestIncomplete(
    std::span<const StreamPosition> positions, const StreamState* user) {
  std::vector<StreamPosition> newest;
  for (const StreamPosition position : positions) {
    if (GetWaitCost(position, user) == kNoWait) continue;
    const auto same =
        std::ranges::find(newest, position.free_list_id, &StreamPosition::free_list_id);
    if (same == newest.end()) {
      newest.push_back(position);
    } else {
      same->sequence = std::max(same->sequence, position.sequence);
    }
  }
  return newest;
}

std::size_t StreamRegistry::EnqueueWaits(StreamState& user,
                                         std::span<const StreamPosition> positions) {
  const std::vector<StreamPosition> newest = FindNewestIncomplete(positions, &user);
  for (const StreamPosition position : newest) {
    const StreamTimeline::RecordedEvent& entry =
        *GetStream(position.free_list_id).timeline.FindCoveringEvent(position.sequence);
    Check(Cuda().StreamWaitEvent(user.handle, entry.event, 0), "cuStreamWaitEvent");
    user.awaited_sequences[position.free_list_id] = entry.sequence;
  }
  return newest.size();
}

std::vector<CUevent> StreamRegistry::FindEvents(std::span<const StreamPosition> positions) {
  std::vector<CUevent> events;
  for (const StreamPosition position : FindNewestIncomplete(positions, nullptr)) {
    events.push_back(
        GetStream(position.free_list_id).timeline.FindCoveringEvent(position.sequence)->event);
  }
  return events;
}

std::vector<StreamPosition> StreamRegistry::ListLatestRecordedPositions() const {
  std::vector<StreamPosition> positions;
  positions.reserve(active_.size());
  for (const StreamState* stream : active_) {
    positions.push_back({stream->free_list.id(), stream->timeline.latest_awaitable_sequence()});
  }
  return positions;
}

std::uint64_t StreamRegistry::CountIncompleteEvents() const {
  std::uint64_t oldest = event_count_;
  for (const StreamState* stream : active_) {
    if (const StreamTimeline::RecordedEvent* entry = stream->timeline.FindOldestIncompleteEvent())
      oldest = std::min(oldest, entry->wait_cost % kEventAtFree);
  }
  return event_count_ - oldest;
}

std::vector<StreamPosition> StreamRegistry::AdvanceAllSequences() {
  std::vector<StreamPosition> positions;
  positions.reserve(active_.size());
  for (StreamState* stream : active_) {
    if (stream->IsStream() || RequiresContextSync(*stream))
      positions.push_back({stream->free_list.id(), stream->timeline.AdvanceSequence()});
  }
  return positions;
}

bool StreamRegistry::MoveCompletedBlocks(SizeCategory category, const StreamState* except) {
  FreeList& shared_list = heap_.free_list(FreeListId::kShared);
  bool may_have_more = false;
  for (StreamState* stream : active_) {
    if (stream == except || stream->free_list[category].empty()) continue;
    scratch_.clear();
    const bool has_listed_all =
        heap_.AppendFree(stream->free_list.id(), category, scratch_, GetMaxListedBlockCount());
    for (const BlockId id : scratch_) {
      if (!IsReusableByAnyStream(heap_[id].position())) continue;
      heap_.InsertFreeBlock(heap_.TakeFront(id, heap_[id].size), shared_list, 0,
                            /*coalesces_shared=*/false);
      may_have_more = may_have_more || !has_listed_all;
    }
  }
  std::erase_if(active_, [this](StreamState* stream) { return TryRecycle(*stream); });
  return may_have_more;
}

}  // namespace millpond::internal
