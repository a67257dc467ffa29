#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "common.h"

namespace millpond::torch {

// Determines which call frees a block.
enum class BlockOrigin : std::uint8_t {
  kOnStream,
  kBound,     // In a private pool, or on a stream that can be destroyed before the free.
  kUncached,  // Allocated while caching was disabled.
  kNative,    // From the native allocator.
};

struct BlockEntry {
  std::size_t requested = 0;
  cudaStream_t stream = nullptr;
  MempoolId_t pool = kNoPool;
  BlockOrigin origin = BlockOrigin::kOnStream;
};

// Tracks one device's allocated blocks and PyTorch's statistics for them. Thread-safe.
class BlockTracker {
 public:
  struct Totals {
    std::size_t allocated = 0;
    std::size_t reserved = 0;
  };

  Totals Add(void* pointer, const BlockEntry& entry) {
    const std::lock_guard lock(lock_);
    entries_.emplace(pointer, entry);
    CountBlock<true>(entry);
    return GetTotals();
  }

  std::optional<BlockEntry> Remove(void* pointer, Totals& updated_totals) {
    const std::lock_guard lock(lock_);
    const auto found = entries_.find(pointer);
    if (found == entries_.end()) return std::nullopt;
    const BlockEntry entry = found->second;
    entries_.erase(found);
    CountBlock<false>(entry);
    updated_totals = GetTotals();
    return entry;
  }

  std::optional<BlockEntry> Find(const void* pointer);
  std::vector<std::pair<void*, BlockEntry>> List(MempoolId_t pool);
  std::size_t GetAllocatedBytes(MempoolId_t pool);

  void CountMemory(bool is_growth, std::size_t bytes, bool is_small, bool is_segment);
  void CountFailure();

  // `pool` supplies the remaining values. Its pending_bytes must exclude private pools' caches.
  caching::DeviceStats Read(const millpond_statistics& pool);
  void ResetPeaks();
  void ResetAccumulatedStats(const millpond_statistics& pool);

 private:
  // Costs half as much as a mutex, for critical sections of a few nanoseconds.
  class SpinLock {
   public:
    void lock() {
      while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { is_held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> is_held_ = false;
  };

  using StatArray = c10::CachingAllocator::StatArray;
  static constexpr std::size_t kAggregate = 0;

  template <bool kIsIncrease>
  static void UpdateStat(StatArray& stats, bool is_small, std::size_t amount) {
    for (const std::size_t kind : {kAggregate, std::size_t{is_small ? 1U : 2U}}) {
      c10::CachingAllocator::Stat& stat = stats[kind];
      const auto change = static_cast<std::int64_t>(amount);
      stat.current += kIsIncrease ? change : -change;
      (kIsIncrease ? stat.allocated : stat.freed) += change;
      if (kIsIncrease) stat.peak = std::max(stat.peak, stat.current);
    }
  }

  template <bool kIsIncrease>
  void CountBlock(const BlockEntry& entry) {
    if (entry.origin == BlockOrigin::kUncached) return;
    const std::size_t size = RoundSize(entry.requested);
    const bool is_small = size < std::size_t{1} << 20;
    if (entry.pool != kNoPool) bytes_in_pools_[entry.pool] += kIsIncrease ? size : -size;
    UpdateStat<kIsIncrease>(stats_.allocation, is_small, 1);
    UpdateStat<kIsIncrease>(stats_.allocated_bytes, is_small, size);
    UpdateStat<kIsIncrease>(stats_.requested_bytes, is_small, entry.requested);
  }

  Totals GetTotals() const {
    return {static_cast<std::size_t>(stats_.allocated_bytes[kAggregate].current),
            static_cast<std::size_t>(stats_.reserved_bytes[kAggregate].current)};
  }

  template <typename Visit>
  void ForEachStat(const Visit& visit);

  SpinLock lock_;
  ska::flat_hash_map<void*, BlockEntry> entries_;
  std::map<MempoolId_t, std::size_t> bytes_in_pools_;
  caching::DeviceStats stats_;
  millpond_statistics statistics_at_reset_{};
};

}  // namespace millpond::torch
