// The cache's side of growth, remapping and release.
#include <iterator>
#include <utility>

#include "allocator/cache/central_cache.h"

namespace millpond::internal {

std::size_t CentralCache::CountAdjacentFreeBytes(BlockId gap, BlockId Block::*side,
                                                 const StreamState* user, WaitCost max_wait_cost) {
  std::size_t bytes = 0;
  for (BlockId id = heap_[gap].*side;
       user != nullptr && heap_[id].free_list_id >= FreeListId::kShared &&
       streams_.GetWaitCostOfFree(heap_[id].position(), user) <= max_wait_cost;
       id = heap_[id].*side) {
    bytes += heap_[id].size;
  }
  return bytes;
}

GrowthRange CentralCache::FindGrowthRange(SizeCategory category, std::size_t bytes,
                                          std::size_t granularity, const StreamState* user,
                                          WaitCost max_wait_cost) {
  const SpinLockHolder lock(lock_);
  GrowthRange best{.category = category, .min_bytes = RoundUp(bytes, granularity)};
  std::vector<BlockId> gaps;
  heap_.AppendFree(FreeListId::kUnmapped, category, gaps);
  for (const BlockId id : gaps) {
    const Block& gap = heap_[id];
    const std::size_t missing_bytes = SaturatingSubtract(
        bytes, CountAdjacentFreeBytes(id, &Block::previous, user, max_wait_cost));
    if (missing_bytes > gap.size + CountAdjacentFreeBytes(id, &Block::next, user, max_wait_cost)) {
      continue;
    }
    const std::size_t min_bytes =
        std::clamp(RoundUp(missing_bytes, granularity), granularity, gap.size);
    if (best.gap == BlockId::kNone ||
        std::pair(min_bytes, gap.address) < std::pair(best.min_bytes, best.gap_extent.address)) {
      best = {category, min_bytes, id, {gap.address, gap.size}, missing_bytes < min_bytes};
    }
  }
  return best;
}

BlockId CentralCache::AddUnmappedRange(SizeCategory category, Extent range) {
  const SpinLockHolder lock(lock_);
  return heap_.InsertFreeBlock(heap_.AddRange(category, range.address, range.size),
                               heap_.free_list(FreeListId::kUnmapped), 0,
                               /*coalesces_shared=*/false);
}

void CentralCache::AccountMemory(Event::Kind kind, SizeCategory category, Extent extent,
                                 bool is_segment) {
  const bool is_small = IsSmall(category);
  const std::size_t change = kind == Event::Kind::kGrow ? extent.size : -extent.size;
  if (category == SizeCategory::kOverflow) {
    counters_.overflow_bytes = overflow_bytes_ += change;
    counters_.peak_overflow_bytes =
        std::max(counters_.peak_overflow_bytes, counters_.overflow_bytes);
    return;
  }
  counters_.held_bytes = reserved_bytes_ += change;
  if (is_small) small_reserved_bytes_ += change;
  counters_.peak_held_bytes = std::max(counters_.peak_held_bytes, counters_.held_bytes);
  if (is_over_limit() && reserved_bytes() <= max_reserved_bytes_) {
    is_over_limit_ = false;
    UpdateFastPathLocked();
  }
  if (kind == Event::Kind::kGrow) CountStageLocked(SlowPathStage::kGrow);
  events_.RecordEvent({.kind = kind,
                       .address = extent.address,
                       .bytes = extent.size,
                       .is_for_small_blocks = is_small,
                       .is_segment = is_segment});
}

void CentralCache::AddMemory(SizeCategory category, BlockId gap, Extent extent,
                             FreeListId free_list_id) {
  const SpinLockHolder lock(lock_);
  const bool is_segment = gap == BlockId::kNone;
  const BlockId id = is_segment ? heap_.AddRange(category, extent.address, extent.size)
                                : heap_.TakeFront(gap, extent.size);
  if (is_segment) protects_segments_ = options_.preallocate == 0;
  AccountMemory(Event::Kind::kGrow, category, extent, is_segment);
  heap_.InsertFreeBlock(id, heap_.free_list(free_list_id), 0,
                        /*coalesces_shared=*/free_list_id != FreeListId::kShared);
}

void* CentralCache::AddDedicatedBlock(Extent extent, bool is_segment, CacheMiss& miss) {
  const SpinLockHolder lock(lock_);
  BlockId id = heap_.AddRange(SizeCategory::kDedicated, extent.address, extent.size);
  AccountMemory(Event::Kind::kGrow, SizeCategory::kDedicated, extent, is_segment);
  id = heap_.InsertFreeBlock(id, heap_.free_list(FreeListId::kShared), 0,
                             /*coalesces_shared=*/false);
  allocated_.ReserveOne(heap_.blocks());
  return MarkAllocated(heap_.TakeFront(id, miss.aligned_bytes), miss.bytes, miss.stream);
}

std::vector<BlockId> CentralCache::TakeForRemap(CacheMiss& miss, ExtentSelector select) {
  const SpinLockHolder lock(lock_);
  // A page must keep its address while a graph uses it, so a graph pool's own blocks do not count.
  std::optional<FreeBlockSnapshot> host_snapshot;
  const FreeBlockSnapshot& snapshot =
      miss.stream.IsStream() ? ListFreeBlocks(miss, miss.category)
                             : host_snapshot.emplace(ListFreeBlocks(miss.category, nullptr));
  return TakeExtents(snapshot, select(snapshot, miss.aligned_bytes), &miss.stream);
}

void* CentralCache::AllocateRemapped(CacheMiss& miss, std::vector<BlockId> taken,
                                     const AliasRange& range) {
  const SpinLockHolder lock(lock_);
  allocated_.ReserveOne(heap_.blocks());
  const BlockId id = heap_.AddRange(miss.category, range.address, miss.aligned_bytes);
  heap_[id].is_remapped = true;
  remapped_[id] = {range.mapping, std::move(taken)};
  ++range.mapping->allocated_block_count;
  CountStageLocked(SlowPathStage::kDefragment);
  return MarkAllocated(id, miss.bytes, miss.stream);
}

void CentralCache::CancelRemap(CacheMiss& miss, std::span<const BlockId> taken) {
  const SpinLockHolder lock(lock_);
  StreamState& stream = miss.stream;
  const StreamPosition position = stream.IsStream() ? stream.GetPosition() : StreamPosition{};
  for (const BlockId id : taken) InsertFreedBlock(id, position);
  if (stream.IsStream()) streams_.RecordEventIfNeeded(stream, kEventAtFree);
}

void CentralCache::FilterUnusedAliases(std::vector<AliasMapping*>& mappings) {
  const SpinLockHolder lock(lock_);
  streams_.Poll(nullptr, PollReason::kMissAboveTarget);
  const auto is_incomplete = [this](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return !streams_.IsReusableByAnyStream({entry.first, entry.second});
  };
  std::erase_if(mappings, [&](const AliasMapping* mapping) {
    return mapping->allocated_block_count > 0 ||
           std::ranges::any_of(mapping->last_sequences, is_incomplete);
  });
}

std::vector<BlockId> CentralCache::TakeForRelease(SizeCategory category, std::size_t bytes,
                                                  PollReason reason, ExtentSelector select) {
  const SpinLockHolder lock(lock_);
  PollStreams(nullptr, reason);
  // Moving the blocks of the only long list would take time and reveal no free page.
  if (ListLargestFreeIds(category, streams_.GetMaxListedBlockCount()) != 1) {
    while (streams_.MoveCompletedBlocks(category, nullptr)) YieldLock();
  }
  const FreeBlockSnapshot snapshot = ListFreeBlocks(category, nullptr);
  return TakeExtents(snapshot, select(snapshot, bytes), nullptr);
}

std::optional<Extent> CentralCache::RemoveMemory(BlockId id, bool was_segment, bool was_suspended) {
  const SpinLockHolder lock(lock_);
  if (was_suspended) {
    counters_.suspended_bytes -= heap_[id].size;
  } else {
    AccountMemory(Event::Kind::kRelease, heap_[id].category, {heap_[id].address, heap_[id].size},
                  was_segment);
  }
  if (was_segment) {
    heap_.RemoveRange(id);
    return std::nullopt;
  }
  const BlockId gap = heap_.InsertFreeBlock(id, heap_.free_list(FreeListId::kUnmapped), 0,
                                            /*coalesces_shared=*/false);
  if (heap_[gap].previous != BlockId::kNone || heap_[gap].next != BlockId::kNone) {
    return std::nullopt;
  }
  const Extent range{heap_[gap].address, heap_[gap].size};
  heap_.RemoveRange(heap_.TakeFront(gap, range.size));
  return range;
}

bool CentralCache::DeferForRelease(std::size_t bytes, ExtentSelector select) {
  const SpinLockHolder lock(lock_);
  for (const SizeCategory category : device_categories_) {
    const FreeBlockSnapshot snapshot = ListFreeBlocks(category, nullptr);
    const std::vector<Extent> extents =
        select(snapshot, SaturatingSubtract(bytes, uses_.CountDeferredForReleaseBytes()));
    // Highest first, since a split block's record stays with its lower part.
    for (std::size_t i = extents.size(); i-- > 0;) {
      for (const FreeBlock& block : snapshot.FindOverlapping(extents[i])) {
        const StreamPosition freed = heap_[block.id].position();
        if (block.wait_cost == kNoWait || !streams_.GetStream(freed.free_list_id).IsStream()) {
          continue;
        }
        const Address start = std::max(block.address, extents[i].address);
        const Address end = std::min(block.end(), extents[i].end());
        uses_.DeferUntil(heap_.TakeExtent(block.id, start, end - start), freed);
      }
    }
  }
  if (AreAllCapturesAnnounced()) {
    streams_.PollContextEvents(nullptr);
  } else if (options_.allow_unrecorded_uses && streams_.NeedsContextEvent()) {
    // On this thread the event could invalidate a capture that the program has not announced.
    is_context_event_requested_ = true;
    UpdateFastPathLocked();
  }
  return uses_.pending_bytes() > 0 || HasFreesThatRequireContextSync();
}

bool CentralCache::HasFreesThatRequireContextSync() {
  return std::ranges::any_of(
      streams_.active(), [this](const StreamState* stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
        return streams_.RequiresContextSync(*stream);
      });
}

CentralCache::HostWait CentralCache::PlanHostWait(std::span<const SizeCategory> categories,
                                                  std::size_t bytes, ExtentSelector select) {
  const SpinLockHolder lock(lock_);
  std::size_t missing_bytes = bytes;
  std::vector<StreamPosition> positions;
  for (const SizeCategory category : categories) {
    const FreeBlockSnapshot snapshot = ListFreeBlocks(category, nullptr);
    const std::vector<Extent> extents = select(snapshot, missing_bytes);
    std::ranges::copy(ListIncompletePositions(snapshot, extents), std::back_inserter(positions));
    for (const Extent& extent : extents) {
      missing_bytes = SaturatingSubtract(missing_bytes, extent.size);
    }
  }
  for (const StreamUseTracker::Pending& pending : uses_.ListPending(nullptr, kEventAfterFree)) {
    if (missing_bytes == 0) break;
    std::ranges::copy(pending.positions, std::back_inserter(positions));
    missing_bytes = SaturatingSubtract(missing_bytes, heap_[pending.id].size);
  }
  // Blocks that the snapshots omit may coalesce into free pages once their work has completed.
  const bool waits_for_all =
      missing_bytes == bytes &&
      std::ranges::any_of(
          categories, [this](SizeCategory category) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
            return ListLargestFreeIds(category, streams_.GetMaxListedBlockCount()) > 1;
          });
  if (waits_for_all) positions = streams_.ListLatestRecordedPositions();
  HostWait wait{streams_.FindEvents(positions), missing_bytes < bytes};
  if (waits_for_all) wait.has_releasable_bytes = !wait.events.empty();
  counters_.host_waits += wait.events.size();
  return wait;
}

bool CentralCache::SynchronizeContext(bool is_forced) {
  const NoCaptureScope no_capture(captures_);
  const SpinLockHolder lock(lock_);
  if (!no_capture || !(is_forced || HasFreesThatRequireContextSync()) ||
      streams_.IsAnyAttachedStreamCapturing()) {
    return false;
  }
  const std::vector<StreamPosition> positions = streams_.AdvanceAllSequences();
  ++counters_.host_waits;
  {
    const SpinLockReleaser unlock(lock_);
    Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");
  }
  streams_.MarkContextCompleted(positions);
  return true;
}

void CentralCache::DestroyEvents() {
  const SpinLockHolder lock(lock_);
  streams_.DestroyEvents();
}

}  // namespace millpond::internal
