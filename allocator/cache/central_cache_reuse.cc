// Reuse of blocks that the fast path cannot take: other streams', pending and adjacent ones.
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/cache/central_cache.h"

namespace millpond::internal {

bool CentralCache::CanReuse(std::size_t bytes) {
  const SpinLockHolder lock(lock_);
  return CanReuseLocked(bytes);
}

bool CentralCache::CanReuseLocked(std::size_t bytes) const {
  return !options_.debug && (!is_over_limit() || allocated_bytes() + bytes <= max_reserved_bytes_);
}

bool CentralCache::WouldPreventSegmentRelease(BlockId id, std::size_t size) const {
  const Block& block = heap_[id];
  return block.previous == BlockId::kNone && block.next == BlockId::kNone &&
         block.size >= kMinProtectedSegmentBytes && size < block.size / kSegmentSplitDivisor;
}

void* CentralCache::ReuseCompletedBlock(CacheMiss& miss, SizeCategory category, PollReason reason,
                                        bool can_span_blocks) {
  const SpinLockHolder lock(lock_);
  if (!CanReuseLocked(miss.aligned_bytes)) return nullptr;
  miss.RecordAttempt(SlowPathStage::kReuseFinished);
  // The reasons differ only in whether the legacy stream gets an event.
  if (!miss.poll_reason ||
      (miss.poll_reason != reason && streams_.legacy().timeline.NeedsEvent())) {
    const auto is_in_use = [legacy = &streams_.legacy()](const StreamState* stream) {
      return stream->IsStream() && (stream != legacy || !stream->timeline.IsIdle());
    };
    if (std::ranges::count_if(streams_.active(), is_in_use) > 1) {
      competing_free_count_ = kCompetitionFreeCount;
    }
    miss.are_streams_competing = competing_free_count_ > 0;
    PollStreams(&miss.stream, reason);
    miss.poll_reason = reason;
    miss.categories = {};
  }
  if (!std::exchange(miss.GetState(category).has_moved_completed_blocks, true)) {
    streams_.MoveCompletedBlocks(category, &miss.stream);
  }
  void* pointer = AllocateBestFit(miss.stream, category, miss.bytes);
  if (pointer == nullptr && can_span_blocks) pointer = AllocateRun(miss, category, kNoWait);
  if (pointer != nullptr) CountStageLocked(SlowPathStage::kReuseFinished);
  return pointer;
}

void* CentralCache::ReuseAfterWait(CacheMiss& miss, SizeCategory category, WaitCost max_wait_cost) {
  const SpinLockHolder lock(lock_);
  if (void* pointer = AllocateRun(miss, category, max_wait_cost)) return pointer;
  if (max_wait_cost == kNoWait) return nullptr;
  // Doubling the bytes bounds the number of snapshots for many small pending blocks.
  for (std::size_t bytes = miss.aligned_bytes;
       WaitForPendingBlocks(miss.stream, max_wait_cost, bytes); bytes *= 2) {
    miss.RecordAttempt(SlowPathStage::kBorrow);
    if (void* pointer = AllocateRun(miss, category, max_wait_cost)) return pointer;
  }
  return nullptr;
}

void* CentralCache::ReuseFreeBlock(CacheMiss& miss, std::optional<WaitCost> max_wait_cost) {
  const SpinLockHolder lock(lock_);
  if (void* pointer = AllocateBestFit(miss.stream, miss.category, miss.bytes)) return pointer;
  return max_wait_cost ? AllocateRun(miss, miss.category, *max_wait_cost) : nullptr;
}

void* CentralCache::AllocateRun(CacheMiss& miss, SizeCategory category, WaitCost max_wait_cost) {
  const FreeBlockSnapshot& snapshot = ListFreeBlocks(miss, category);
  const auto needs_wait = [&](const FreeBlock& block) {
    return block.wait_cost != kNoWait && block.wait_cost <= max_wait_cost;
  };
  if (max_wait_cost != kNoWait && std::ranges::any_of(snapshot.blocks(), needs_wait)) {
    miss.RecordAttempt(SlowPathStage::kBorrow);
  }
  const std::optional<Address> run = snapshot.FindRun(miss.aligned_bytes, max_wait_cost);
  return run ? AllocateExtent(snapshot, *run, miss.bytes, miss.stream) : nullptr;
}

void* CentralCache::AllocateExtent(const FreeBlockSnapshot& snapshot, Address address,
                                   std::size_t bytes, StreamState& user) {
  allocated_.ReserveOne(heap_.blocks());
  const Extent extent{address, RoundUp(bytes, kAlignment)};
  return MarkAllocated(TakeExtents(snapshot, {&extent, 1}, &user).front(), bytes, user);
}

void* CentralCache::AllocateAt(void* pointer, std::size_t bytes, StreamState& user) {
  const Extent extent{reinterpret_cast<Address>(pointer), RoundUp(bytes, kAlignment)};
  const auto contains_extent = [&](const Extent& run) {
    return run.address <= extent.address && extent.address < run.end() && extent.end() <= run.end();
  };
  const DriverScope scope(context_);
  PollStreams(&user, PollReason::kMiss);
  std::vector<SizeCategory> categories = device_categories_;
  std::ranges::partition(categories,
                         [&](SizeCategory category) { return category == GetSizeCategory(bytes); });
  for (const SizeCategory category : categories) {
    streams_.MoveCompletedBlocks(category, &user);
    const FreeBlockSnapshot snapshot = ListFreeBlocks(category, &user, /*lists_all=*/true);
    if (extent.address % kAlignment == 0 &&
        std::ranges::any_of(snapshot.FindRuns(kNoWait), contains_extent)) {
      return AllocateExtent(snapshot, extent.address, bytes, user);
    }
  }
  throw Error(ErrorCode::kInvalidPointer,
              absl::StrFormat("The %s at %p are not free for this stream: they are allocated, used "
                              "by incomplete work, or no longer in the pool.",
                              FormatSize(bytes), pointer));
}

// Makes `user` wait for pending blocks, cheapest first, and moves `bytes` of them to its free list.
bool CentralCache::WaitForPendingBlocks(StreamState& user, WaitCost max_wait_cost,
                                        std::size_t bytes) {
  if (uses_.pending_bytes() == 0) return false;
  std::vector<BlockId> ids;
  std::vector<StreamPosition> positions;
  for (const StreamUseTracker::Pending& pending : uses_.ListPending(&user, max_wait_cost)) {
    if (bytes == 0) break;
    ids.push_back(pending.id);
    positions.insert(positions.end(), pending.positions.begin(), pending.positions.end());
    bytes = SaturatingSubtract(bytes, heap_[pending.id].size);
  }
  if (ids.empty()) return false;
  counters_.stream_waits += streams_.EnqueueWaits(user, positions);
  CountStageLocked(SlowPathStage::kBorrow);
  const StreamPosition position = user.GetPosition();
  // An unattached stream cannot record an event after this call.
  if (!user.IsAttached()) streams_.RecordEvent(user, kEventAtFree);
  for (const BlockId id : ids) {
    uses_.RemovePending(id);
    InsertFreedBlock(id, position);
  }
  return true;
}

std::size_t CentralCache::InsertFreedBlock(BlockId id, StreamPosition freed) {
  FreeList& free_list = heap_.free_list(freed.free_list_id);
  // Coalescing with shared blocks would make a competing stream wait for them.
  const bool coalesces_shared = freed.free_list_id != FreeListId::kShared &&
                                competing_free_count_ == 0 &&
                                streams_.GetStream(freed.free_list_id).IsStream();
  if (!heap_[id].is_remapped) {
    return heap_[heap_.InsertFreeBlock(id, free_list, freed.sequence, coalesces_shared)].size;
  }
  const RemappedBlock remapped = std::move(remapped_.extract(id).mapped());
  const std::size_t size = heap_[id].size;
  heap_.RemoveRange(id);
  --remapped.alias->allocated_block_count;
  SequenceNumber& last_sequence = remapped.alias->last_sequences[freed.free_list_id];
  last_sequence = std::max(last_sequence, freed.sequence);
  for (const BlockId primary : remapped.primary_blocks) {
    heap_.InsertFreeBlock(primary, free_list, freed.sequence, coalesces_shared);
  }
  return size;
}

void CentralCache::InsertCompletedPendingBlocks() {
  uses_.CollectCompleted([this](BlockId id, StreamPosition freed)
                             ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) { InsertFreedBlock(id, freed); });
}

// Runs on an occasional hit. Otherwise pending blocks would keep free ones from coalescing.
void CentralCache::CollectPendingBlocks() {
  const DriverScope scope(context_);
  streams_.PollEvents();
  InsertCompletedPendingBlocks();
  if (uses_.pending_bytes() == 0) return;
  collect_interval_ = std::min(collect_interval_ * 2, kMaxCollectInterval);
  hits_until_collect_ = collect_interval_;
}

void CentralCache::PollStreams(const StreamState* user, PollReason reason) {
  // The progress of `user` matters only for the pending blocks that it used.
  streams_.Poll(uses_.pending_bytes() == 0 ? user : nullptr, reason);
  InsertCompletedPendingBlocks();
}

std::size_t CentralCache::ListLargestFreeIds(SizeCategory category, std::size_t max_small_count) {
  scratch_.clear();
  std::size_t truncated_count = 0;
  const auto append = [&](FreeListId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    if (!heap_.AppendFree(id, category, scratch_, max_small_count)) ++truncated_count;
  };
  append(FreeListId::kShared);
  for (const StreamState* stream : streams_.active()) append(stream->free_list.id());
  return truncated_count;
}

FreeBlockSnapshot CentralCache::ListFreeBlocks(SizeCategory category, const StreamState* user,
                                               bool lists_all) {
  ListLargestFreeIds(category, lists_all ? kAllBlocks : streams_.GetMaxListedBlockCount());
  std::vector<FreeBlock> blocks = heap_.ListRunsThrough(scratch_);
  for (FreeBlock& block : blocks) {
    block.wait_cost = streams_.GetWaitCostOfFree(heap_[block.id].position(), user);
  }
  return FreeBlockSnapshot(std::move(blocks));
}

const FreeBlockSnapshot& CentralCache::ListFreeBlocks(CacheMiss& miss, SizeCategory category) {
  CacheMiss::CategoryState& state = miss.GetState(category);
  if (state.heap_version != heap_.version(category)) {
    state.free_blocks = ListFreeBlocks(category, &miss.stream);
    state.heap_version = heap_.version(category);
  }
  return state.free_blocks;
}

std::vector<StreamPosition> CentralCache::ListIncompletePositions(const FreeBlockSnapshot& snapshot,
                                                                  std::span<const Extent> extents) {
  std::vector<StreamPosition> positions;
  for (const Extent& extent : extents) {
    for (const FreeBlock& block : snapshot.FindOverlapping(extent)) {
      if (block.wait_cost != kNoWait) positions.push_back(heap_[block.id].position());
    }
  }
  return positions;
}

std::vector<BlockId> CentralCache::TakeExtents(const FreeBlockSnapshot& snapshot,
                                               std::span<const Extent> extents, StreamState* user) {
  if (const auto positions = ListIncompletePositions(snapshot, extents); !positions.empty()) {
    counters_.stream_waits += streams_.EnqueueWaits(*user, positions);
    CountStageLocked(SlowPathStage::kBorrow);
  }
  // Highest first, since a split block's record stays with its lower part.
  std::vector<BlockId> taken(extents.size());
  for (std::size_t i = extents.size(); i-- > 0;) {
    const BlockId first = snapshot.FindOverlapping(extents[i]).front().id;
    taken[i] = heap_.TakeExtent(first, extents[i].address, extents[i].size);
  }
  return taken;
}

std::size_t CentralCache::GetPeakDemand(std::size_t bytes) {
  const SpinLockHolder lock(lock_);
  return std::max(peak_demand(), allocated_bytes() + bytes);
}

std::uint64_t CentralCache::CountIncompleteEvents() {
  const SpinLockHolder lock(lock_);
  return streams_.CountIncompleteEvents();
}

void CentralCache::CountStage(SlowPathStage stage) {
  const SpinLockHolder lock(lock_);
  CountStageLocked(stage);
}

void CentralCache::CountStageLocked(SlowPathStage stage) {
  ++counters_.slow_path_stages.at(static_cast<std::size_t>(stage));
}

void CentralCache::CountFailure() {
  const SpinLockHolder lock(lock_);
  ++counters_.failures;
}

}  // namespace millpond::internal
