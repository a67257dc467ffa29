#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "allocator/base/mutex.h"
#include "allocator/diagnostics/event_dispatcher.h"
#include "allocator/heap/allocated_block_map.h"
#include "allocator/heap/free_block_snapshot.h"
#include "allocator/heap/heap.h"
#include "allocator/pages/alias_table.h"
#include "allocator/policy/placement.h"
#include "allocator/streams/stream_registry.h"
#include "allocator/streams/stream_use_tracker.h"
#include "millpond/pool.h"

namespace millpond::internal {

// The arguments of any of Pool's allocation methods.
struct AllocationRequest {
  std::size_t bytes = 0;
  CUstream stream = nullptr;
  bool is_optional = false;  // Returns null instead of waiting, running callbacks or throwing.
  Client client{};
  bool is_for_any_stream = false;
  std::optional<Sharing> sharing = std::nullopt;
  const std::shared_ptr<GraphPoolState>* private_pool = nullptr;
  std::optional<void*> address = std::nullopt;
};

using StageSet = std::bitset<kSlowPathStageCount>;

// A request that no free block could serve at once, and what the slow path has observed since.
struct CacheMiss {
  void RecordAttempt(SlowPathStage stage) { attempted_stages.set(static_cast<std::size_t>(stage)); }

  StreamState& stream;
  const std::size_t bytes;
  bool is_capturing = false;
  const std::size_t aligned_bytes = RoundUp(bytes, kAlignment);
  const SizeCategory category = GetSizeCategory(bytes);
  bool are_streams_competing = false;
  // Later stages reuse these, for the small and the large category.
  struct CategoryState {
    FreeBlockSnapshot free_blocks;
    std::optional<std::uint64_t> heap_version;  // Unset if `free_blocks` is outdated.
    bool has_moved_completed_blocks = false;
  };
  std::array<CategoryState, 2> categories{};
  CategoryState& GetState(SizeCategory size_category) {
    return categories.at(IsSmall(size_category) ? 0 : 1);
  }
  std::optional<PollReason> poll_reason = std::nullopt;  // Of the latest query of the streams.
  StageSet attempted_stages{};
};

// Where new pages would serve a request with the least growth.
struct GrowthRange {
  SizeCategory category = SizeCategory::kLarge;
  std::size_t min_bytes = 0;  // The request minus the adjacent free blocks.
  BlockId gap{};              // Unmapped addresses, or kNone for a new address range or segment.
  Extent gap_extent{};
  bool has_remainder = false;  // The block would end before `min_bytes` do.
};

// All blocks of a pool, allocated and free, and the streams that use them. It makes no memory call:
// PoolMemory adds and removes memory. Thread-safe. Its lock is released around every callback and
// every driver call that can block, so a cache hit never waits for one.
class CentralCache {
 public:
  // `on_new_capture` runs when a call is the first from a graph capture.
  CentralCache(const Context& context, Memory memory, CaptureTracker& captures,
               EventDispatcher& events, std::function<void()> on_new_capture);

  // The program's calls: the fast path here, and the rest in central_cache.cc.

  // A hit on an attached stream: one lock, one best-fit search and one map insertion. Otherwise
  // these return null or false, and the caller uses Allocate or Free.
  [[gnu::always_inline]] void* TryAllocateFast(std::size_t bytes, CUstream handle, Client client) {
    const SpinLockHolder lock(lock_);
    StreamState* stream = streams_.FindAttached(handle);
    if (stream == nullptr || is_fast_path_disabled_) [[unlikely]] {
      return nullptr;
    }
    void* pointer = AllocateBestFit(*stream, GetSizeCategory(bytes), bytes);
    if (client && pointer != nullptr) ChargeClient(pointer, client);
    return pointer;
  }
  [[gnu::always_inline]] bool TryFreeFast(void* pointer, CUstream handle) {
    const SpinLockHolder lock(lock_);
    StreamState* stream = streams_.FindAttached(handle);
    if (stream == nullptr || is_fast_path_disabled_) [[unlikely]] {
      return false;
    }
    FreeOnAttachedStream(FindAllocated(pointer), *stream);
    return true;
  }

  // Calls `on_miss` if no free block is reusable at once.
  void* Allocate(const AllocationRequest& request, absl::FunctionRef<void*(CacheMiss&)> on_miss);
  // Returns whether the stream is capturing.
  bool Free(void* pointer, CUstream handle);
  void FreeBound(void* pointer);
  void FreeAfterDevice(void* pointer, bool records_context_event);
  // Whether a context-wide wait covers every stream that may have used a block.
  bool DoesContextCoverAllUses();
  void Bind(void* pointer, CUstream handle);
  void RecordUse(void* pointer, CUstream handle);

  // Each returns the state to pass to its counterpart.
  StreamState& Attach(CUstream handle);
  void Detach(StreamState& stream);
  StreamState& BeginCapture(CUstream handle, const std::shared_ptr<GraphPoolState>& graph_pool);
  void EndCapture(StreamState& stream);
  // Throws kInvalidArgument if the stream cannot access the pool's memory.
  Capture GetCapture(CUstream handle);
  void AddPeer(Device peer);

  void Configure(const Options& options, std::size_t max_reserved_bytes);
  // Call it when an observer or a recorder has been added or removed.
  void UpdateFastPath();
  void StartRecording(const std::shared_ptr<TraceRecorder>& recorder);

  // For SlowPath, in central_cache_reuse.cc. Each returns the allocated block, or null.

  // False in debug mode, and if the request would keep the pool above a lowered limit.
  bool CanReuse(std::size_t bytes);
  // Queries events and takes a block whose last work has completed. With `can_span_blocks` it may
  // consist of adjacent blocks from several free lists.
  void* ReuseCompletedBlock(CacheMiss& miss, SizeCategory category, PollReason reason,
                            bool can_span_blocks);
  // Takes other streams' free or pending blocks, after cuStreamWaitEvent.
  void* ReuseAfterWait(CacheMiss& miss, SizeCategory category, WaitCost max_wait_cost);
  // Takes the best fit or, with `max_wait_cost`, a run of adjacent blocks.
  void* ReuseFreeBlock(CacheMiss& miss, std::optional<WaitCost> max_wait_cost);
  // The peak of allocated bytes since the latest release, if `bytes` more were allocated now.
  std::size_t GetPeakDemand(std::size_t bytes);
  std::uint64_t CountIncompleteEvents();
  void CountStage(SlowPathStage stage);
  void CountFailure();

  // For PoolMemory, in central_cache_memory.cc. A block that is "taken" is in no free list.

  // Runs under the lock, and returns ascending free extents of about `bytes`.
  using ExtentSelector =
      absl::FunctionRef<std::vector<Extent>(const FreeBlockSnapshot&, std::size_t bytes)>;

  // With no `user`, adjacent free blocks do not count.
  GrowthRange FindGrowthRange(SizeCategory category, std::size_t bytes, std::size_t granularity,
                              const StreamState* user, WaitCost max_wait_cost);
  BlockId AddUnmappedRange(SizeCategory category, Extent range);
  // Adds newly mapped pages at the start of `gap`, or a segment if that is kNone.
  void AddMemory(SizeCategory category, BlockId gap, Extent extent, FreeListId free_list_id);
  void* AddDedicatedBlock(Extent extent, bool is_segment, CacheMiss& miss);

  std::vector<BlockId> TakeForRemap(CacheMiss& miss, ExtentSelector select);
  void* AllocateRemapped(CacheMiss& miss, std::vector<BlockId> taken, const AliasRange& range);
  void CancelRemap(CacheMiss& miss, std::span<const BlockId> taken);
  // Keeps the mappings that no allocated block and no enqueued work uses.
  void FilterUnusedAliases(std::vector<AliasMapping*>& mappings);

  std::vector<BlockId> TakeForRelease(SizeCategory category, std::size_t bytes, PollReason reason,
                                      ExtentSelector select);
  // Removes a taken block whose memory was released. Returns its address range if that is empty.
  std::optional<Extent> RemoveMemory(BlockId id, bool was_segment, bool was_suspended);
  // Makes extents pending until their last work completes, since a running job would keep
  // coalescing new frees into them. Returns whether waiting can make more memory releasable.
  bool DeferForRelease(std::size_t bytes, ExtentSelector select);
  struct HostWait {
    std::vector<CUevent> events;
    bool has_releasable_bytes = false;
  };
  // Returns the events after which the selected extents and pending blocks are releasable.
  HostWait PlanHostWait(std::span<const SizeCategory> categories, std::size_t bytes,
                        ExtentSelector select);
  // Calls cuCtxSynchronize. Returns false instead if a capture may be open or, unless `is_forced`,
  // if no free needs it. Requires a DriverScope.
  bool SynchronizeContext(bool is_forced);
  void ResetPeakDemand();
  void DestroyEvents();

  // Tags and memory that is not on the device, in central_cache_tags.cc.

  // For the calling thread. Returns the id to pass to EndTagScope.
  std::uint64_t BeginTagScope(std::string_view name);
  void EndTagScope(std::uint64_t id);
  std::vector<std::string> ListTagNames();  // By TagIndex.
  // Without kOverflow and the categories of suspended tags.
  std::vector<SizeCategory> ListDeviceCategories();
  std::vector<SizeCategory> ListAllCategories();
  // A suspended tag serves no request. Throws kInvalidArgument if one is in progress.
  void SetSuspended(TagIndex tag, bool is_suspended);
  // The ordinals of the devices whose streams may access blocks.
  std::vector<int> ListOtherDevices();
  // The ascending, coalesced addresses of the tag's contents, other than those of exported blocks.
  std::vector<Extent> ListUnsharedExtents(TagIndex tag);
  // The primary addresses of the tag's exported blocks.
  std::vector<Extent> ListExportedExtents(TagIndex tag);
  // Moves the tag's blocks, and those of `pages` that are its own, out of or into the statistics of
  // device memory.
  void AccountSuspendedPages(TagIndex tag, std::span<Page* const> pages, bool is_suspended);
  void SetHostCopyBytes(std::size_t bytes);
  void* ReuseOverflowBlock(CacheMiss& miss, WaitCost max_wait_cost);
  std::size_t overflow_bytes() const { return overflow_bytes_; }

  // Queries, in central_cache_queries.cc. The first four take no lock.

  std::size_t reserved_bytes() const { return reserved_bytes_.load(std::memory_order_relaxed); }
  std::size_t small_reserved_bytes() const { return small_reserved_bytes_; }
  std::size_t max_reserved_bytes() const { return max_reserved_bytes_; }
  // A limit can be lowered below the reserved bytes.
  bool is_over_limit() const { return is_over_limit_.load(std::memory_order_relaxed); }

  struct Usage {
    std::size_t allocated_bytes = 0;  // With padding.
    std::size_t block_count = 0;
    std::uint64_t allocation_count = 0;
    std::uint64_t stream_wait_count = 0;
    std::uint64_t overflow_allocation_count = 0;
  };
  Usage GetUsage();
  Options GetOptions();
  // Without the fields that PoolMemory adds.
  Statistics GetStatistics();
  Snapshot GetSnapshot();
  std::vector<ClientUsage> ListClients();
  std::vector<BlockInfo> ListLargestBlocks(std::size_t max_count);
  std::optional<BlockInfo> FindBlock(const void* pointer);
  FreeBlockSnapshot GetFreeBlocks(SizeCategory category);
  // Without the blocks of existing graphs and private pools.
  FreeBlockSnapshot GetReclaimableBlocks(SizeCategory category);
  // The allocated blocks that share a page with the largest free blocks.
  std::vector<BlockInfo> ListPinningBlocks(std::size_t max_count,
                                           absl::FunctionRef<bool(Address)> is_page_start);
  std::size_t CountFreeBytes(const GraphPoolState& graph_pool);
  // The pending bytes that no graph retains.
  std::size_t CountAwaitableBytes();
  bool IsAnyBlockRetainedByGraph();
  // The peak of allocated bytes since the previous call.
  std::size_t TakePeakSample();
  void ResetPeaks();

  struct ExportedBlock {
    std::size_t size = 0;
    const AliasMapping* alias = nullptr;  // For a remapped block.
  };
  // Returns a number that identifies the block until it is freed.
  std::uint64_t AssignExportSerial(void* pointer);
  std::optional<ExportedBlock> FindExportedBlock(Address address, std::uint64_t serial);

 private:
  struct StreamCall {
    StreamState& stream;
    Capture capture;
  };
  struct TagState {
    std::string name;
    bool is_suspended = false;
    int miss_count = 0;  // Misses in progress.
  };
  struct TagScope {
    std::uint64_t id = 0;
    std::thread::id thread;
    TagIndex tag = kUntagged;
  };
  struct RemappedBlock {
    AliasMapping* alias = nullptr;
    std::vector<BlockId> primary_blocks;
  };

#define MILLPOND_LOCKED ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_)

  [[gnu::always_inline]] void* AllocateBestFit(StreamState& stream, SizeCategory category,
                                               std::size_t bytes) MILLPOND_LOCKED {
    if (hits_until_collect_ != 0 && --hits_until_collect_ == 0) [[unlikely]] {
      CollectPendingBlocks();
    }
    const std::size_t size = RoundUp(bytes, kAlignment);
    const BlockId fit = heap_.FindBestFit(stream.free_list, category, size);
    if (fit == BlockId::kNone || (protects_segments_ && WouldPreventSegmentRelease(fit, size)))
      return nullptr;
    allocated_.ReserveOne(heap_.blocks());
    const bool takes_back = !IsSmall(category) && ShouldTakeBack(heap_.blocks(), fit, size);
    return MarkAllocated(takes_back ? heap_.TakeBack(fit, size) : heap_.TakeFront(fit, size), bytes,
                         stream);
  }

  // Call allocated_.ReserveOne before taking the block.
  void* MarkAllocated(BlockId id, std::size_t bytes, const StreamState& stream) MILLPOND_LOCKED {
    Block& block = heap_[id];
    block.stream = stream.handle;
    block.padding = block.size - bytes;
    block.client = 0;
    allocated_.Insert(heap_.blocks(), id);
    ++counters_.allocations;
    counters_.live_bytes += bytes;
    padding_bytes_ += block.padding;
    recent_peak_ = std::max(recent_peak_, counters_.live_bytes);
    return reinterpret_cast<void*>(block.address);
  }

  void ChargeClient(void* pointer, Client client) MILLPOND_LOCKED {
    if (client.number() >= clients_.size()) [[unlikely]] {
      clients_.resize(client.number() + 1);
    }
    Block& block = heap_[FindAllocated(pointer)];
    block.client = client.number();
    ClientUsage& usage = clients_[block.client];
    usage.client = client;
    ++usage.allocations;
    usage.live_bytes += block.requested();
    usage.peak_live_bytes = std::max(usage.peak_live_bytes, usage.live_bytes);
  }

  // Returns the map's link to the block. Throws kInvalidPointer if there is none.
  BlockId& FindAllocated(void* pointer) MILLPOND_LOCKED {
    BlockId& link = allocated_.Find(heap_.blocks(), reinterpret_cast<Address>(pointer));
    if (link == BlockId::kNone) [[unlikely]] {
      ThrowInvalidPointer(pointer);
    }
    return link;
  }

  [[gnu::always_inline]] void FreeOnAttachedStream(BlockId& link,
                                                   StreamState& stream) MILLPOND_LOCKED {
    const BlockId id = link;
    const Block& block = heap_[id];
    if (block.is_remapped || block.has_use_record || block.is_off_device ||
        (competing_free_count_ > 0 && block.category == SizeCategory::kLarge)) {
      return FreeWithStreamUses(link, &stream, stream.GetPosition());
    }
    UnmarkAllocated(link);
    heap_.InsertFreeBlock(id, stream.free_list, stream.timeline.IssueSequence(),
                          /*coalesces_shared=*/competing_free_count_ == 0);
  }

  void UnmarkAllocated(BlockId& link) MILLPOND_LOCKED {
    const Block& block = heap_[link];
    counters_.live_bytes -= block.requested();
    padding_bytes_ -= block.padding;
    if (block.client != 0) clients_[block.client].live_bytes -= block.requested();
    allocated_.Erase(heap_.blocks(), link);
  }

  // Lets waiting threads run between two batches of a long operation.
  void YieldLock() MILLPOND_LOCKED;

  // These two release the lock around driver calls.
  StreamCall LookUpStream(CUstream handle) MILLPOND_LOCKED;
  StreamCall QueryStream(CUstream handle) MILLPOND_LOCKED;
  void RequireAccess(const StreamState& stream) MILLPOND_LOCKED;
  StreamState& SelectOwner(const AllocationRequest& request,
                           const StreamCall& call) MILLPOND_LOCKED;
  bool ShouldSynchronizeOnMiss(const AllocationRequest& request,
                               const StreamState& stream) MILLPOND_LOCKED;
  void FinishAllocation(void* pointer, const AllocationRequest& request, StreamState& owner,
                        const Capture& capture) MILLPOND_LOCKED;
  void AddCurrentDeviceUse(void* pointer, CUstream handle) MILLPOND_LOCKED;
  void FreeWithStreamUses(BlockId& link, StreamState* stream, StreamPosition freed) MILLPOND_LOCKED;
  void FreeInCapture(void* pointer, StreamState& stream, const Capture& capture) MILLPOND_LOCKED;
  void FinishFree(const Event& event) MILLPOND_LOCKED;
  void MergeGraphPoolBlocks(const std::shared_ptr<GraphPoolState>& graph_pool,
                            CUstream handle) MILLPOND_LOCKED;
  void RecordRequestedContextEvent() MILLPOND_LOCKED;
  void TryRecordContextEvent() MILLPOND_LOCKED;
  void UpdateFastPathLocked() MILLPOND_LOCKED;

  // Returns the tag of the calling thread. Throws kInvalidArgument if it is suspended.
  TagIndex SelectTag() MILLPOND_LOCKED;
  void UpdateDeviceCategories() MILLPOND_LOCKED;
  BlockLocation GetLocation(SizeCategory category) const MILLPOND_LOCKED;
  std::vector<BlockId> ListBlocksWithContents(TagIndex tag) MILLPOND_LOCKED;
  void SetOffDevice(Block& block, bool is_off_device) MILLPOND_LOCKED;
  std::size_t CountPendingDeviceBytes() MILLPOND_LOCKED;

  bool CanReuseLocked(std::size_t bytes) const MILLPOND_LOCKED;
  bool WouldPreventSegmentRelease(BlockId id, std::size_t size) const MILLPOND_LOCKED;
  // Returns the size of the largest free block that results.
  std::size_t InsertFreedBlock(BlockId id, StreamPosition freed) MILLPOND_LOCKED;
  void InsertCompletedPendingBlocks() MILLPOND_LOCKED;
  void CollectPendingBlocks() MILLPOND_LOCKED;
  void PollStreams(const StreamState* user, PollReason reason) MILLPOND_LOCKED;
  // With wait costs for `user`, or for the host if that is null.
  // It may omit blocks smaller than a page, unless `lists_all`.
  FreeBlockSnapshot ListFreeBlocks(SizeCategory category, const StreamState* user,
                                   bool lists_all = false) MILLPOND_LOCKED;
  // Fills `scratch_`, and returns the number of free lists that it has truncated. With at most one,
  // every run of adjacent free blocks that could hold a page includes a listed block.
  std::size_t ListLargestFreeIds(SizeCategory category,
                                 std::size_t max_small_count) MILLPOND_LOCKED;
  const FreeBlockSnapshot& ListFreeBlocks(CacheMiss& miss, SizeCategory category) MILLPOND_LOCKED;
  std::vector<StreamPosition> ListIncompletePositions(
      const FreeBlockSnapshot& snapshot, std::span<const Extent> extents) MILLPOND_LOCKED;
  // Takes ascending free extents, after making `user` wait for those that need it.
  std::vector<BlockId> TakeExtents(const FreeBlockSnapshot& snapshot,
                                   std::span<const Extent> extents,
                                   StreamState* user) MILLPOND_LOCKED;
  void* AllocateExtent(const FreeBlockSnapshot& snapshot, Address address, std::size_t bytes,
                       StreamState& user) MILLPOND_LOCKED;
  void* AllocateAt(void* pointer, std::size_t bytes, StreamState& user) MILLPOND_LOCKED;
  void* AllocateRun(CacheMiss& miss, SizeCategory category, WaitCost max_wait_cost) MILLPOND_LOCKED;
  bool WaitForPendingBlocks(StreamState& user, WaitCost max_wait_cost,
                            std::size_t bytes) MILLPOND_LOCKED;
  void CountStageLocked(SlowPathStage stage) MILLPOND_LOCKED;

  std::size_t CountAdjacentFreeBytes(BlockId gap, BlockId Block::*side, const StreamState* user,
                                     WaitCost max_wait_cost) MILLPOND_LOCKED;
  void AccountMemory(Event::Kind kind, SizeCategory category, Extent extent,
                     bool is_segment) MILLPOND_LOCKED;
  bool HasFreesThatRequireContextSync() MILLPOND_LOCKED;

  std::size_t allocated_bytes() const MILLPOND_LOCKED {
    return counters_.live_bytes + padding_bytes_;
  }
  std::size_t peak_demand() const MILLPOND_LOCKED {
    return std::max(earlier_demand_, recent_peak_);
  }
  void RestartRecentPeak() MILLPOND_LOCKED;
  // These two omit the blocks that are not in device memory.
  std::vector<BlockId> ListFreeIds(const StreamState& stream) MILLPOND_LOCKED;
  std::size_t CountFreeBytes(const StreamState& stream) MILLPOND_LOCKED;
  Statistics ComputeStatistics() MILLPOND_LOCKED;
  std::vector<BlockInfo> ListBlocks() MILLPOND_LOCKED;
  BlockInfo DescribeBlock(BlockId id, BlockState state, void* stream) MILLPOND_LOCKED;
  [[noreturn]] void ThrowInvalidPointer(void* pointer) MILLPOND_LOCKED;

#undef MILLPOND_LOCKED

  SpinLock lock_;
  // Set while observers, `debug`, pinned memory, a lowered limit, tags or a requested context event
  // need every call to take the general path.
  bool is_fast_path_disabled_ ABSL_GUARDED_BY(lock_) = false;
  bool protects_segments_ ABSL_GUARDED_BY(lock_) = false;
  // While streams compete for memory, none coalesces shared blocks into its own list, and large
  // frees get an event at once so that another stream can wait for them.
  std::uint32_t competing_free_count_ ABSL_GUARDED_BY(lock_) = 0;
  std::uint32_t hits_until_collect_ ABSL_GUARDED_BY(lock_) = 0;  // 0 while nothing is pending.
  std::uint32_t collect_interval_ ABSL_GUARDED_BY(lock_) = 0;
  std::size_t padding_bytes_ ABSL_GUARDED_BY(lock_) = 0;
  // A hit updates only `recent_peak_`. RestartRecentPeak folds it into the longer-lived peaks.
  std::size_t recent_peak_ ABSL_GUARDED_BY(lock_) = 0;
  std::size_t earlier_demand_ ABSL_GUARDED_BY(lock_) = 0;
  std::size_t unsampled_peak_ ABSL_GUARDED_BY(lock_) = 0;
  Statistics counters_ ABSL_GUARDED_BY(lock_);
  Heap heap_ ABSL_GUARDED_BY(lock_);
  AllocatedBlockMap allocated_ ABSL_GUARDED_BY(lock_);
  StreamRegistry streams_ ABSL_GUARDED_BY(lock_);
  StreamUseTracker uses_ ABSL_GUARDED_BY(lock_);
  absl::flat_hash_map<BlockId, RemappedBlock> remapped_ ABSL_GUARDED_BY(lock_);
  std::vector<ClientUsage> clients_ ABSL_GUARDED_BY(lock_);  // By client number.
  std::vector<const Context*> peers_ ABSL_GUARDED_BY(lock_);
  std::vector<BlockId> scratch_ ABSL_GUARDED_BY(lock_);
  Options options_ ABSL_GUARDED_BY(lock_);
  std::uint64_t latest_capture_id_ ABSL_GUARDED_BY(lock_) = 0;
  bool is_context_event_requested_ ABSL_GUARDED_BY(lock_) = false;
  std::deque<TagState> tags_ ABSL_GUARDED_BY(lock_) = {TagState{}};  // By TagIndex.
  std::vector<TagScope> tag_scopes_ ABSL_GUARDED_BY(lock_);          // Oldest first.
  std::uint64_t latest_tag_scope_id_ ABSL_GUARDED_BY(lock_) = 0;
  std::vector<SizeCategory> device_categories_ ABSL_GUARDED_BY(lock_) = heap_.categories();
  std::size_t off_device_block_count_ ABSL_GUARDED_BY(lock_) = 0;

  // Written under the lock.
  std::atomic<std::size_t> reserved_bytes_ = 0;
  std::atomic<std::size_t> small_reserved_bytes_ = 0;
  std::atomic<std::size_t> max_reserved_bytes_ = 0;
  std::atomic<bool> is_over_limit_ = false;
  std::atomic<std::size_t> overflow_bytes_ = 0;

  const Context& context_;
  const bool is_host_;
  CaptureTracker& captures_;
  EventDispatcher& events_;
  const std::function<void()> on_new_capture_;
};

}  // namespace millpond::internal
