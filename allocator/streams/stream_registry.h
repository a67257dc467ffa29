#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "allocator/driver/attachment_reporter.h"
#include "allocator/heap/heap.h"
#include "allocator/policy/tuning.h"
#include "allocator/streams/capture_tracker.h"
#include "allocator/streams/context_events.h"
#include "allocator/streams/stream_identity.h"
#include "allocator/streams/stream_timeline.h"

namespace millpond::internal {

using GraphPoolStreamKey = std::tuple<const GraphPoolState*, CUstream, StreamKey>;

// A pool's state for one stream, or for one stream's blocks in a graph pool.
struct StreamState {
  explicit StreamState(FreeList& blocks) : free_list(blocks) {}

  StreamPosition GetPosition() { return {free_list.id(), timeline.IssueSequence()}; }
  // False for the host and graph pool states, which can neither record events nor wait.
  bool IsStream() const { return handle != nullptr; }
  bool IsPrivate() const {
    return !IsStream() && graph_pool != nullptr && graph_pool->private_id != 0;
  }
  // Whether a graph or a private pool that still exists owns the free blocks.
  bool IsRetained() const {
    return !IsStream() && graph_pool != nullptr && !graph_pool->IsUnreferenced();
  }
  // Only an attached stream may be used outside the call that passed it.
  bool IsAttached() const {
    return attachment_count > 0 && announcement_count == 0 && !outlasts_announcement;
  }

  FreeList& free_list;
  CUstream handle = nullptr;
  const Context* context = nullptr;
  // For a stream, the pool announced for its capture. For a graph pool state, its pool.
  std::shared_ptr<GraphPoolState> graph_pool;
  StreamTimeline timeline;
  std::optional<StreamKey> key;
  int attachment_count = 0;
  int announcement_count = 0;
  bool outlasts_announcement = false;  // Its capture was open when the last announcement ended.
  int reference_count = 0;  // Requests in progress, and blocks that it uses or is bound to.
  absl::flat_hash_map<FreeListId, SequenceNumber> awaited_sequences;
  std::optional<GraphPoolStreamKey> graph_pool_key;
};

// Prevents a state from being recycled. Construct and destroy it under CentralCache's lock.
class StreamStateRef {
 public:
  explicit StreamStateRef(StreamState& stream) : stream_(stream) { ++stream.reference_count; }
  StreamStateRef(const StreamStateRef&) = delete;
  StreamStateRef& operator=(const StreamStateRef&) = delete;
  ~StreamStateRef() { --stream_.reference_count; }

 private:
  StreamState& stream_;
};

enum class PollReason {
  kMiss,  // Records no event on the legacy stream, which is a barrier between blocking streams.
  kMissAboveTarget,
  kRelease,
  kAutomaticRelease,  // Records no context-wide event.
};

// Tracks a pool's streams, and decides when a block that one freed is reusable by another.
class StreamRegistry {
 public:
  StreamRegistry(const Context& context, Heap& heap, CaptureTracker& captures);

  // Returns null unless the stream is attached. The legacy stream always is, since it can be
  // neither destroyed nor captured.
  StreamState* FindAttached(CUstream handle) {
    return handle == latest_handle_ ? latest_ : LookUpAttached(handle);
  }
  // A capturing stream is matched by handle alone, so no event may be recorded for the result.
  StreamState& Find(const StreamIdentity& identity);
  StreamState& GetStream(FreeListId free_list_id) { return *streams_[GetIndex(free_list_id)]; }
  StreamState& legacy() { return *streams_[0]; }
  // The legacy stream of the calling thread's current device, which may not be the pool's.
  StreamState& FindLegacyOfCurrentDevice();
  // Requests blocks that are used without stream order: pinned memory and AllocateForAnyStream.
  StreamState& host() { return *streams_[1]; }
  // Holds the blocks of FreeAfterDevice, which behave like those of a destroyed private pool.
  StreamState& FindDeviceWide() { return FindInGraphPool(device_wide_pool_, nullptr); }
  bool IsDeviceWide(const StreamState& stream) const {
    return stream.graph_pool == device_wide_pool_;
  }
  bool HasDeviceWideFrees() const;
  // Holds what `handle` frees in a graph pool, for reuse by that stream in that pool.
  StreamState& FindInGraphPool(const std::shared_ptr<GraphPoolState>& graph_pool, CUstream handle);
  std::vector<StreamState*> ListGraphPoolStreams() const;
  PrimaryContexts& contexts() { return contexts_; }

  void Attach(StreamState& stream);
  void Detach(StreamState& stream);
  void BeginCapture(StreamState& stream, const std::shared_ptr<GraphPoolState>& shared);
  void EndCapture(StreamState& stream);
  // For a stream that was found not to be capturing.
  void ClearCaptureState(StreamState& stream);
  // A call on the legacy stream invalidates a capture that another thread has just begun on a
  // blocking stream. A miss therefore makes one only on a thread that uses that stream itself.
  static void MarkThreadAsLegacyStreamUser();
  static bool MayThreadUseLegacyStream();
  // Detects a capture that an attached stream has joined with no announcement.
  bool IsAnyAttachedStreamCapturing() const;

  // For a stream that the current call has passed, and that is not capturing.
  void RecordEvent(StreamState& stream, WaitCost kind);
  // The same if the stream has a free that no event covers, and no capture prevents it.
  void RecordEventIfNeeded(StreamState& stream, WaitCost kind);

  // Updates the completed work of all streams but `except`, and records events for attached streams
  // that lack one.
  void Poll(const StreamState* except, PollReason reason);

  // Records a context-wide event if a free needs one and no capture is known, and queries the
  // earlier ones.
  void PollContextEvents(const StreamState* except);

  // Queries existing stream events only.
  void PollEvents();

  bool HasCompleted(StreamPosition position) {
    return position.free_list_id == FreeListId::kShared ||
           GetStream(position.free_list_id).timeline.HasCompleted(position.sequence);
  }
  // The cost for `user`, or for the host if that is null, to wait for `position`.
  WaitCost GetWaitCost(StreamPosition position, const StreamState* user);

  // With unrecorded uses, another stream can reuse a block only when the work of the whole context
  // at the time of the free has completed.
  void AllowUnrecordedUses(bool allows) { allows_unrecorded_uses_ = allows; }
  // False if a context-wide event is needed anyway.
  bool BenefitsFromStreamEvents(const StreamState& stream) const {
    return !allows_unrecorded_uses_ || stream.context != &context_;
  }
  bool IsReusableByAnyStream(StreamPosition freed) {
    return HasCompleted(freed) && !AwaitsContextCompletion(freed);
  }
  WaitCost GetWaitCostOfFree(StreamPosition freed, const StreamState* user) {
    const bool is_own = user != nullptr && freed.free_list_id == user->free_list.id();
    return !is_own && AwaitsContextCompletion(freed) ? kUnreachable : GetWaitCost(freed, user);
  }
  // Whether only a context-wide wait or event can show that the stream's frees have completed.
  bool RequiresContextSync(const StreamState& stream) const;
  // Whether a free has no event that covers it, and only a context-wide one would.
  bool NeedsContextEvent(const StreamState* except = nullptr) const;
  // Returns true once each time that many such streams have accumulated.
  bool TakeContextSyncRequest() { return std::exchange(is_context_sync_requested_, false); }

  // Orders later work of `user` after `positions`, none of which is unreachable. Returns the number
  // of cuStreamWaitEvent calls.
  std::size_t EnqueueWaits(StreamState& user, std::span<const StreamPosition> positions);
  // Returns the events that cover `positions`.
  std::vector<CUevent> FindEvents(std::span<const StreamPosition> positions);
  // For each stream, the position that its newest event covers.
  std::vector<StreamPosition> ListLatestRecordedPositions() const;
  // How far the host is ahead of the device, in events recorded since the oldest incomplete one.
  std::uint64_t CountIncompleteEvents() const;

  // Returns the current position of every stream, to pass to MarkContextCompleted after a context-
  // wide wait or event.
  std::vector<StreamPosition> AdvanceAllSequences();
  void MarkContextCompleted(std::span<const StreamPosition> positions);

  // Moves completed blocks to the shared list, and recycles the states that have nothing left.
  // Returns true if another call may move more, since each examines a bounded number.
  bool MoveCompletedBlocks(SizeCategory category, const StreamState* except);
  // The bound to pass to Heap::AppendFree in a loop over all free lists.
  std::size_t GetMaxListedBlockCount() const {
    return std::max(kMaxListedBlockCount / (active_.size() + 1), kMinListedBlocksPerList);
  }

  // Destroys the events and streams in the pool's own context, before it is reset.
  void DestroyEvents();

  const std::vector<StreamState*>& active() const { return active_; }

 private:
  static std::size_t GetIndex(FreeListId free_list_id) {
    return static_cast<std::size_t>(free_list_id) -
           static_cast<std::size_t>(FreeListId::kFirstStream);
  }
  // Runs `action` unless a call on the stream could be captured or invalidate a capture.
  bool RunOutsideCapture(const StreamState& stream, absl::FunctionRef<void()> action);
  bool TryPollAttachedStream(StreamState& stream, PollReason reason);
  StreamState* LookUpAttached(CUstream handle);
  bool MayHaveUnrecordedUses(const StreamState& stream) const {
    return allows_unrecorded_uses_ && stream.IsStream();
  }
  bool AwaitsContextCompletion(StreamPosition freed) {
    return allows_unrecorded_uses_ && freed.free_list_id != FreeListId::kShared &&
           MayHaveUnrecordedUses(GetStream(freed.free_list_id)) &&
           !GetStream(freed.free_list_id).timeline.IsContextCompleted(freed.sequence);
  }

  StreamState& Add(CUstream handle, const Context& context);
  StreamState& AddKeyed(StreamKey key, CUstream handle, const Context& context);
  void UpdateAttachedMap(StreamState& stream);
  void RecordEventBeforeChange(StreamState& stream, int& counter, int change);
  bool TryRecycle(StreamState& stream);
  std::vector<StreamPosition> FindNewestIncomplete(std::span<const StreamPosition> positions,
                                                   const StreamState* user);

  CUstream latest_handle_ = CU_STREAM_LEGACY;
  StreamState* latest_ = nullptr;
  StreamState* latest_found_ = nullptr;
  const Context& context_;
  PrimaryContexts contexts_{context_};
  Heap& heap_;
  CaptureTracker& captures_;
  std::vector<std::unique_ptr<StreamState>> streams_;
  std::vector<StreamState*> active_;
  std::map<const Context*, std::vector<StreamState*>> recycled_;
  std::size_t next_sweep_count_ = kMinSweepCount;
  bool is_context_sync_requested_ = false;
  absl::flat_hash_map<CUstream, StreamState*> attached_;
  absl::flat_hash_map<StreamKey, StreamState*> by_key_;
  absl::flat_hash_map<CUstream, StreamState*> by_handle_;
  absl::flat_hash_map<GraphPoolStreamKey, StreamState*> by_graph_pool_;

  std::shared_ptr<GraphPoolState> device_wide_pool_ = std::make_shared<GraphPoolState>();
  bool allows_unrecorded_uses_ = false;
  ContextEvents context_events_;
  std::uint64_t event_count_ = 0;
  std::vector<BlockId> scratch_;
  AttachmentReporter attachment_reporter_;
};

}  // namespace millpond::internal
