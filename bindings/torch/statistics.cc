// PerDeviceAllocator's statistics and snapshots, converted to PyTorch's types.
#include <algorithm>
#include <set>

#include "per_device_allocator.h"

namespace millpond::torch {
namespace {

// Splits SEGMENT_MAP entries at segment boundaries: PyTorch's viewer requires each to lie within
// one segment.
std::vector<TraceEntry> SplitMappings(const std::vector<TraceEntry>& entries,
                                      const std::set<std::size_t>& segment_boundaries) {
  std::vector<TraceEntry> split;
  split.reserve(entries.size());
  for (TraceEntry entry : entries) {
    if (entry.action_ == TraceEntry::SEGMENT_MAP) {
      const std::size_t end = entry.addr_ + entry.size_;
      for (auto it = segment_boundaries.upper_bound(entry.addr_);
           it != segment_boundaries.end() && *it < end; ++it) {
        split.emplace_back(entry).size_ = *it - entry.addr_;
        entry.addr_ = *it;
      }
      entry.size_ = end - entry.addr_;
    }
    split.push_back(entry);
  }
  return split;
}

}  // namespace

millpond_statistics PerDeviceAllocator::ReadPoolStatistics() {
  millpond_statistics statistics{};
  if (is_initialized())
    CheckStatus(millpond_read_statistics(pool_, &statistics, sizeof statistics));
  return statistics;
}

caching::DeviceStats PerDeviceAllocator::ReadStats() {
  millpond_statistics pool = ReadPoolStatistics();
  std::map<MempoolId_t, std::int64_t> reserved_bytes;
  for (const MemPools::Target& target : mem_pools_.List()) {
    const std::size_t cached = target.GetCachedBytes();
    pool.pending_bytes -= std::min(cached, pool.pending_bytes);
    reserved_bytes[target.id] = static_cast<std::int64_t>(cached);
  }
  caching::DeviceStats stats = block_tracker_.Read(pool);
#if MILLPOND_TORCH_IS_AT_LEAST(13)
  const std::lock_guard lock(mutex_);
  for (auto& [id, bytes] : reserved_bytes) {
    bytes += static_cast<std::int64_t>(block_tracker_.GetAllocatedBytes(id));
    private_bytes_[id];
  }
  for (auto& [id, stat] : private_bytes_) {
    const std::int64_t change = reserved_bytes[id] - stat.current;
    change > 0 ? stat.increase(change) : stat.decrease(-change);
    stats.reserved_bytes_by_private_pools[id][0] = stat;
  }
#endif
  return stats;
}

void PerDeviceAllocator::ResetPeaks() {
  block_tracker_.ResetPeaks();
  const std::lock_guard lock(mutex_);
  for (auto& [id, stat] : private_bytes_) stat.reset_peak();
}

void PerDeviceAllocator::ResetAccumulatedStats() {
  block_tracker_.ResetAccumulatedStats(ReadPoolStatistics());
  const std::lock_guard lock(mutex_);
  for (auto& [id, stat] : private_bytes_) stat.reset_accumulated();
}

// A segment is a maximal range of adjacent blocks of one pool.
std::vector<caching::SegmentInfo> PerDeviceAllocator::ListSegments(
    std::vector<millpond_block>& remapped_blocks) {
  std::vector<millpond_block> blocks;
  const auto append_block = [](void* list, const millpond_block* block) {
    static_cast<std::vector<millpond_block>*>(list)->push_back(*block);
  };
  if (is_initialized()) CheckStatus(millpond_visit_blocks(pool_, append_block, &blocks));
  const bool has_pages = ReadPoolStatistics().uses_plain_segments == 0;

  std::vector<caching::SegmentInfo> segments;
  for (const millpond_block& block : blocks) {
    if (block.state == MILLPOND_BLOCK_REMAPPED) {
      remapped_blocks.push_back(block);
      continue;
    }
    const MempoolId_t id = mem_pools_.FindMempoolId(block.private_pool);
    const bool is_large = block.is_among_small_blocks == 0;
    if (segments.empty() || segments.back().address + segments.back().total_size != block.address ||
        segments.back().owner_private_pool_id != id || segments.back().is_large != is_large) {
      caching::SegmentInfo& added = segments.emplace_back();
      added.device = device_;
      added.address = block.address;
      added.is_large = is_large;
      added.is_expandable = has_pages;
      added.owner_private_pool_id = id;
    }
    caching::SegmentInfo& segment = segments.back();
    const std::optional<BlockEntry> entry =
        block_tracker_.Find(reinterpret_cast<void*>(block.address));
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.size;
    info.allocated = block.state == MILLPOND_BLOCK_LIVE;
    info.active = info.allocated || (block.state == MILLPOND_BLOCK_PENDING && id == kNoPool);
    info.requested_size = entry ? entry->requested : info.active ? block.size : 0;
    // Only the segments of a private pool belong to a stream.
    if (id != kNoPool && info.allocated) segment.stream = ToTorchStream(block.stream);
    segment.total_size += block.size;
    segment.requested_size += info.requested_size;
    segment.allocated_size += info.allocated ? block.size : 0;
    segment.active_size += info.active ? block.size : 0;
  }
  return segments;
}

void PerDeviceAllocator::AddToSnapshot(caching::SnapshotInfo& snapshot, MempoolId_t pool_filter,
                                       bool includes_traces) {
  History& history = shared_.history;
  std::vector<millpond_block> remapped_blocks;
  std::set<std::size_t> segment_boundaries;
  for (caching::SegmentInfo& segment : ListSegments(remapped_blocks)) {
    segment_boundaries.insert({segment.address, segment.address + segment.total_size});
    if (pool_filter == kNoPool || pool_filter == segment.owner_private_pool_id)
      snapshot.segments.push_back(std::move(segment));
  }
  if (!includes_traces) return;
  std::vector<TraceEntry>& entries = snapshot.device_traces.emplace_back(
      SplitMappings(history.ListEntries(device_), segment_boundaries));
  const auto active = static_cast<std::size_t>(ReadStats().active_bytes[0].current);
  history.Record(history.MakeEntry({TraceEntry::SNAPSHOT, device_, 0, active}));
  if (entries.empty()) return;
  // Remapped pages are listed under their alias mappings, so report the primary ranges as unmapped.
  for (const millpond_block& block : remapped_blocks) {
    TraceEntry entry =
        history.MakeEntry({TraceEntry::SEGMENT_UNMAP, device_, block.address, block.size});
    entry.time_ = entries.back().time_;
    entries.push_back(entry);
  }
}

}  // namespace millpond::torch
