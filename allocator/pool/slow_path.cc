#include "allocator/pool/slow_path.h"

#include <algorithm>
#include <limits>

#include "allocator/platform/profiler_range.h"

namespace millpond::internal {
namespace {

constexpr std::size_t kUnlimitedGrowth = std::numeric_limits<std::size_t>::max();

}  // namespace

SlowPath::SlowPath(PoolMemory& memory, CentralCache& cache, Reclaimer& reclaimer,
                   const AllocationRequest& request, CacheMiss& miss)
    : memory_(memory),
      cache_(cache),
      reclaimer_(reclaimer),
      request_(request),
      miss_(miss),
      reclaim_request_{.requested_bytes = request.bytes,
                       .is_capturing = miss.is_capturing,
                       .is_optional = request.is_optional},
      // A private pool could not allocate a remapped block at the same address again.
      can_remap_(!miss.stream.IsPrivate()) {}

void* SlowPath::Allocate() {
  const ProfilerRange profiler_range("SlowPath");
  do {
    if (void* block = RunStages()) return block;
  } while (reclaimer_.RunNextStage(reclaim_request_));
  if (request_.is_optional) return nullptr;
  if (void* block = OverflowToHost()) return block;
  reclaimer_.ThrowOutOfMemory(reclaim_request_, miss_.attempted_stages);
}

void* SlowPath::RunStages() {
  const Context& context = memory_.device().context();
  const DriverScope scope(context);
  miss_.poll_reason.reset();
  if (void* block = ReuseCompletedBlocks()) return block;

  const MutexLock lock(memory_.mapping_mutex);
  // The legacy stream counts as capturing while any blocking stream is.
  const StreamState& stream = miss_.stream;
  if (stream.IsStream()) reclaim_request_.is_capturing = IsCapturing(context, stream.handle);
  if (reclaim_request_.is_capturing || !stream.IsStream()) max_wait_cost_ = kNoWait;
  rejected_growth_bytes_ = 0;
  do {
    should_repeat_stages_ = false;
    budget_.reset();
    if (void* block = RunGrowthStages()) return block;
  } while (should_repeat_stages_);

  reclaim_request_.missing_bytes =
      std::max<std::size_t>(SaturatingSubtract(min_growth_bytes_, GetAvailableBytes()), 1);
  const bool can_use_all_free_pages =
      can_remap_ && max_wait_cost_ != kNoWait && !request_.sharing && !memory_.uses_segments();
  reclaim_request_.usable_category =
      can_use_all_free_pages ? std::optional(miss_.category) : std::nullopt;
  return nullptr;
}

void* SlowPath::RunGrowthStages() {
  if (request_.sharing || memory_.is_debug()) return AllocateDedicated();
  // Under `fraction`, the maximum rises when the rest of the process shrinks.
  if (cache_.is_over_limit()) cache_.Configure(memory_.options(), GetBudget().max_reserved_bytes);
  min_growth_bytes_ = miss_.aligned_bytes;
  if (!cache_.CanReuse(miss_.aligned_bytes)) return nullptr;
  // Another thread may have grown the pool while this one waited for the mutex.
  if (void* block = cache_.ReuseFreeBlock(miss_, std::nullopt)) return block;
  peak_demand_ = cache_.GetPeakDemand(miss_.aligned_bytes);
  min_growth_bytes_ = kUnlimitedGrowth;

  if (void* block = GrowWithinTarget()) return block;
  if (ReleaseOversizedPages()) return nullptr;
  if (void* block = RemapOrWaitRateLimited()) return block;
  if (void* block = GrowWithinLimit()) return block;
  return RemapOrWaitUnlimited();
}

void* SlowPath::ReuseCompletedBlocks() {
  const ProfilerRange profiler_range(__func__);
  if (request_.sharing) return nullptr;
  if (void* block = ReuseCompletedBlock(miss_.category, PollReason::kMiss)) return block;
  const bool uses_large_blocks = IsSmall(miss_.category) && memory_.is_small_category_exhausted();
  return uses_large_blocks
             ? ReuseCompletedBlock(GetOtherCategory(miss_.category), PollReason::kMiss)
             : nullptr;
}

void* SlowPath::AllocateDedicated() {
  const ProfilerRange profiler_range(__func__);
  min_growth_bytes_ = memory_.GetDedicatedSize(miss_.bytes, request_.sharing);
  if (!CanGrow(min_growth_bytes_)) return nullptr;
  void* block = memory_.AllocateDedicated(miss_, request_.sharing);
  if (block == nullptr) rejected_growth_bytes_ = min_growth_bytes_;
  return block;
}

// Grows while the pool stays near its peak of allocated bytes.
void* SlowPath::GrowWithinTarget() {
  const ProfilerRange profiler_range(__func__);
  if (!uses_large_pages()) return nullptr;
  bytes_below_target_ =
      SaturatingSubtract(GrowthPolicy::GetTargetBytes(peak_demand_, memory_.capacity_bytes()),
                         cache_.reserved_bytes());
  return Grow(kNoWait, bytes_below_target_);
}

// Releases free pages that have become too large for the heap's fragmentation. The next pass
// through the stages grows with smaller ones.
bool SlowPath::ReleaseOversizedPages() {
  const ProfilerRange profiler_range(__func__);
  if (!uses_large_pages() || reclaim_request_.is_capturing || memory_.options().preallocate > 0 ||
      !memory_.growth_policy().TakeReplacementToken(cache_.GetUsage().allocation_count) ||
      !memory_.ReleaseLargePages(miss_.category,
                                 GrowthPolicy::GetOversizedPageSize(GetGrowthInputs()))) {
    return false;
  }
  should_repeat_stages_ = true;
  return true;
}

// Avoids growth beyond the target, as far as the growth policy's token buckets allow.
void* SlowPath::RemapOrWaitRateLimited() {
  const ProfilerRange profiler_range(__func__);
  if (!uses_large_pages()) return nullptr;
  if (void* block = ReuseCompletedBlock(miss_.category)) return block;
  if (cache_.small_reserved_bytes() > cache_.reserved_bytes() / kSmallCategorySharingDivisor) {
    if (void* block = ReuseCompletedBlock(GetOtherCategory(miss_.category))) return block;
  }

  GrowthPolicy& policy = memory_.growth_policy();
  const CentralCache::Usage before = cache_.GetUsage();
  const bool can_create_mapping = policy.CanRemap(before.allocation_count);
  const WaitCost max_wait_cost =
      policy.CanWait(before.allocation_count) ? std::min(max_wait_cost_, kEventAtFree) : kNoWait;
  // A pool that cannot grow would only repeat these searches in RemapOrWaitUnlimited.
  if (!can_create_mapping && miss_.are_streams_competing &&
      cache_.reserved_bytes() + miss_.aligned_bytes > memory_.capacity_bytes()) {
    return nullptr;
  }
  void* block = Remap(kNoWait, bytes_below_target_, can_create_mapping);
  if (block != nullptr) return block;
  if (max_wait_cost != kNoWait) {
    block = cache_.ReuseAfterWait(miss_, miss_.category, max_wait_cost);
    if (block == nullptr) block = Grow(max_wait_cost, bytes_below_target_);
  }
  if (block == nullptr) block = Remap(max_wait_cost, kUnlimitedGrowth, can_create_mapping);
  const std::uint64_t wait_count = cache_.GetUsage().stream_wait_count - before.stream_wait_count;
  if (wait_count > 0) policy.RecordWaits(wait_count, cache_.CountIncompleteEvents());
  return block;
}

void* SlowPath::GrowWithinLimit() {
  const ProfilerRange profiler_range(__func__);
  return Grow(kNoWait, kUnlimitedGrowth);
}

// The pool cannot grow by the whole request, so every alternative is tried, cheapest wait first.
void* SlowPath::RemapOrWaitUnlimited() {
  const ProfilerRange profiler_range(__func__);
  if (void* block = ReuseCompletedBlock(miss_.category)) return block;
  const SizeCategory other_category = GetOtherCategory(miss_.category);
  for (const WaitCost level : {kNoWait, kEventAtFree, kEventAfterFree}) {
    const WaitCost max_wait_cost = std::min(level, max_wait_cost_);
    if (void* block = cache_.ReuseAfterWait(miss_, miss_.category, max_wait_cost)) return block;
    if (void* block = Grow(max_wait_cost, kUnlimitedGrowth)) return block;
    // A wait for an event that was recorded at a free costs less than a new alias mapping.
    if (level == kNoWait && max_wait_cost_ != kNoWait) {
      if (void* block = cache_.ReuseAfterWait(miss_, miss_.category, kEventAtFree)) return block;
    }
    if (void* block = Remap(max_wait_cost, kUnlimitedGrowth, /*can_create_mapping=*/true)) {
      return block;
    }
    if (IsSmall(miss_.category)) memory_.MarkSmallCategoryExhausted();
    if (!IsSmall(miss_.category) && miss_.aligned_bytes > cache_.small_reserved_bytes()) {
      continue;
    }
    if (void* block = ReuseCompletedBlock(other_category)) return block;
    if (void* block = cache_.ReuseAfterWait(miss_, other_category, max_wait_cost)) return block;
  }
  return nullptr;
}

void* SlowPath::ReuseCompletedBlock(SizeCategory category, PollReason reason) {
  // Small blocks coalesce as they are freed, and may be too many to list at every miss.
  const bool can_span_blocks = !IsSmall(category) && !memory_.uses_segments();
  return cache_.ReuseCompletedBlock(miss_, category, reason, can_span_blocks);
}

// Maps new pages next to free blocks of at most `max_wait_cost`, and allocates from both.
void* SlowPath::Grow(WaitCost max_wait_cost, std::size_t max_growth_bytes) {
  const GrowthRange range =
      memory_.FindGrowthRange(miss_.category, miss_.aligned_bytes, &miss_.stream, max_wait_cost);
  if (range.min_bytes > max_growth_bytes || !MapMemory(range)) return nullptr;
  return cache_.ReuseFreeBlock(miss_, max_wait_cost);
}

// Maps free pages at an alias address. If they are too few, the pool first grows by the difference.
void* SlowPath::Remap(WaitCost max_wait_cost, std::size_t max_growth_bytes,
                      bool can_create_mapping) {
  if (!uses_large_pages() || !can_remap_) return nullptr;
  const PoolMemory::RemapResult result = memory_.Remap(miss_, max_wait_cost, can_create_mapping);
  if (result.has_driver_failed) can_remap_ = false;
  if (result.pointer != nullptr || !can_remap_ || !can_create_mapping) return result.pointer;

  GrowthRange range =
      memory_.FindGrowthRange(miss_.category, miss_.aligned_bytes, &miss_.stream, max_wait_cost);
  const std::size_t missing_bytes =
      RoundUp(miss_.aligned_bytes - result.free_page_bytes, memory_.granularity());
  if (missing_bytes >= range.min_bytes || missing_bytes > max_growth_bytes) return nullptr;
  range.min_bytes = missing_bytes;
  return MapMemory(range) ? Remap(max_wait_cost, 0, can_create_mapping) : nullptr;
}

// Chooses the growth and its page size, and adds it to the cache.
bool SlowPath::MapMemory(const GrowthRange& range) {
  min_growth_bytes_ = std::min(min_growth_bytes_, range.min_bytes);
  if (!CanGrow(range.min_bytes)) return false;

  const MemoryBudget budget = GetBudget();
  const GrowthInputs inputs = GetGrowthInputs();
  const std::size_t page_size = GrowthPolicy::GetPageSize(inputs, memory_.granularity());
  std::size_t preferred_bytes = std::min(
      {IsSmall(miss_.category)
           ? std::min(cache_.small_reserved_bytes() / kSmallCategoryGrowthDivisor, page_size)
           : memory_.growth_policy().ChooseMinGrowthBytes(inputs),
       GetAvailableBytes(), budget.available_without_headroom});
  if (const std::optional<std::size_t> max_growth = memory_.options().max_growth) {
    preferred_bytes = std::min(preferred_bytes, range.min_bytes + *max_growth);
  }
  const std::size_t bytes =
      std::max(range.min_bytes, RoundDown(preferred_bytes, memory_.granularity()));

  const bool used_segments = memory_.uses_segments();
  const bool is_shared = miss_.are_streams_competing || !miss_.stream.IsStream();
  const bool has_grown = memory_.Grow(
      range, bytes, page_size, is_shared ? FreeListId::kShared : miss_.stream.free_list.id());
  budget_.reset();
  if (has_grown && range.min_bytes > budget.available_without_headroom) {
    cache_.CountStage(SlowPathStage::kSpendHeadroom);
  }
  if (has_grown || memory_.uses_segments() != used_segments) {
    // Another thread may take the new memory first, or the pool has switched to segments.
    should_repeat_stages_ = true;
  } else {
    // The driver may reject memory that it reported as free. A smaller growth may still succeed.
    rejected_growth_bytes_ = bytes;
    should_repeat_stages_ = should_repeat_stages_ || bytes > range.min_bytes;
  }
  return has_grown;
}

GrowthInputs SlowPath::GetGrowthInputs() {
  const FreeBlockSnapshot& free_blocks = miss_.GetState(miss_.category).free_blocks;
  GrowthInputs inputs{.request_bytes = miss_.aligned_bytes,
                      .peak_bytes = peak_demand_,
                      .reserved_bytes = cache_.reserved_bytes(),
                      .available_bytes = GetBudget().available_to_pool,
                      .are_streams_competing = miss_.are_streams_competing,
                      .free_block_count = free_blocks.blocks().size()};
  for (const Extent& run : free_blocks.FindRuns(kUnreachable)) {
    if (run.size >= memory_.granularity()) inputs.free_run_sizes.push_back(run.size);
  }
  return inputs;
}

const MemoryBudget& SlowPath::GetBudget() {
  if (!budget_) budget_ = memory_.ReadBudget();
  return *budget_;
}

std::size_t SlowPath::GetAvailableBytes() {
  std::size_t bytes = GetBudget().available_to_pool;
  if (!reclaimer_.can_use_headroom()) {
    bytes = GetBudget().available_without_headroom;
    if (memory_.device().is_host()) {
      const std::size_t max_bytes =
          2 * std::max(peak_demand_, miss_.aligned_bytes) + kPinnedSlackBytes;
      bytes = std::min(bytes, SaturatingSubtract(max_bytes, cache_.reserved_bytes()));
    }
  }
  return rejected_growth_bytes_ != 0 ? std::min(bytes, rejected_growth_bytes_ - 1) : bytes;
}

bool SlowPath::CanGrow(std::size_t bytes) {
  miss_.RecordAttempt(SlowPathStage::kGrow);
  if (reclaimer_.can_use_headroom() &&
      GetBudget().available_to_pool > GetBudget().available_without_headroom) {
    miss_.RecordAttempt(SlowPathStage::kSpendHeadroom);
  }
  return bytes <= GetAvailableBytes();
}

}  // namespace millpond::internal
