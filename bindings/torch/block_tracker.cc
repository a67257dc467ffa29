#include "block_tracker.h"

namespace millpond::torch {

std::optional<BlockEntry> BlockTracker::Find(const void* pointer) {
  const std::lock_guard lock(lock_);
  const auto found = entries_.find(const_cast<void*>(pointer));
  return found != entries_.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<std::pair<void*, BlockEntry>> BlockTracker::List(MempoolId_t pool) {
  std::vector<std::pair<void*, BlockEntry>> list;
  const std::lock_guard lock(lock_);
  for (const auto& block : entries_) {
    if (block.second.pool == pool) list.push_back(block);
  }
  return list;
}

std::size_t BlockTracker::GetAllocatedBytes(MempoolId_t pool) {
  const std::lock_guard lock(lock_);
  return bytes_in_pools_[pool];
}

// As with expandable segments, only cuMemAlloc allocations count as segments.
void BlockTracker::CountMemory(bool is_growth, std::size_t bytes, bool is_small, bool is_segment) {
  const auto change = is_growth ? UpdateStat<true> : UpdateStat<false>;
  const std::lock_guard lock(lock_);
  change(stats_.reserved_bytes, is_small, bytes);
  if (is_segment) change(stats_.segment, is_small, 1);
  ++(is_growth ? stats_.num_device_alloc : stats_.num_device_free);
}

void BlockTracker::CountFailure() {
  const std::lock_guard lock(lock_);
  ++stats_.num_ooms;
}

caching::DeviceStats BlockTracker::Read(const millpond_statistics& pool) {
  constexpr std::size_t kReleaseStageIndex = 4;
  const std::lock_guard lock(lock_);
  caching::DeviceStats stats = stats_;
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  c10::CachingAllocator::Stat& active = stats.active_bytes[kAggregate];
  active.current += static_cast<std::int64_t>(pool.pending_bytes);
  active.peak = std::max(active.peak, active.current);
  stats.num_alloc_retries =
      static_cast<std::int64_t>(pool.slow_path_stages[kReleaseStageIndex] -
                                statistics_at_reset_.slow_path_stages[kReleaseStageIndex]);
  stats.num_sync_all_streams =
      static_cast<std::int64_t>(pool.host_waits - statistics_at_reset_.host_waits);
  stats.max_split_size = -1;
  return stats;
}

template <typename Visit>
void BlockTracker::ForEachStat(const Visit& visit) {
  for (StatArray* stats : {&stats_.allocation, &stats_.segment, &stats_.allocated_bytes,
                           &stats_.reserved_bytes, &stats_.requested_bytes}) {
    for (auto& stat : *stats) visit(stat);
  }
}

void BlockTracker::ResetPeaks() {
  const std::lock_guard lock(lock_);
  ForEachStat([](auto& stat) { stat.reset_peak(); });
}

void BlockTracker::ResetAccumulatedStats(const millpond_statistics& pool) {
  const std::lock_guard lock(lock_);
  ForEachStat([](auto& stat) { stat.reset_accumulated(); });
  stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
  statistics_at_reset_ = pool;
}

}  // namespace millpond::torch
