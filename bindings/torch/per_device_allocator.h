#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "block_tracker.h"
#include "history.h"
#include "mem_pools.h"
#include "native_pools.h"
#include "stream_attachments.h"

namespace millpond::torch {

// State shared by the allocators of all devices.
struct SharedState {
  caching::CUDAAllocator& native;
  History history{};
  std::atomic<bool> is_caching = true;
  std::atomic<bool> is_native_default = false;  // The native allocator serves the default pool.
  std::mutex observers_mutex{};
  std::vector<caching::OutOfMemoryObserver> oom_observers{};
};

// Whether this thread is in an allocator call that has recorded its stack, and so may take the GIL.
bool IsInAllocatorCall();

// The allocator for one device. It creates no CUDA context before the first allocation.
class PerDeviceAllocator {
 public:
  PerDeviceAllocator(DeviceIndex device, SharedState& shared);

  millpond_pool* pool() {
    millpond_pool* existing = pool_.load(std::memory_order_acquire);
    return existing != nullptr ? existing : InitializePool();
  }
  bool is_initialized() const { return pool_ != nullptr; }
  millpond_pool* GetPoolForOrigin(BlockOrigin origin) {
    return origin == BlockOrigin::kUncached ? GetUncachedPool() : pool();
  }
  DeviceIndex index() const { return device_; }
  BlockTracker& block_tracker() { return block_tracker_; }
  MemPools& mem_pools() { return mem_pools_; }
  NativePools& native_pools() { return native_pools_; }
  StreamAttachments& attachments() { return attachments_; }

  void* Allocate(std::size_t bytes, cudaStream_t stream, bool is_stream_attached);
  void AllocateAt(void* pointer, std::size_t bytes, cudaStream_t stream, MempoolId_t id);
  // Free and RecordUse return false if `pointer` was not allocated on this device.
  bool Free(void* pointer);
  bool RecordUse(void* pointer, c10::cuda::CUDAStream stream);

  // Tracks `blocks` in place of pool `id`'s blocks, after the native allocator has restored them.
  void ReplaceNativeBlocks(MempoolId_t id, const std::vector<std::pair<void*, BlockEntry>>& blocks);
  void ReleaseNativeCache();

  double fraction() const { return fraction_; }
  void SetFraction(double fraction);
  void EmptyCache(MempoolId_t id);

  // Records growth or release by Millpond or, if `is_native`, by PyTorch's native allocator.
  void RecordMemoryEvent(const History::TraceEvent& event, bool is_small, bool is_native);

  // Defined in statistics.cc.
  caching::DeviceStats ReadStats();
  void ResetPeaks();
  void ResetAccumulatedStats();
  void AddToSnapshot(caching::SnapshotInfo& snapshot, MempoolId_t pool_filter,
                     bool includes_traces);

 private:
  millpond_pool* InitializePool();
  void ApplyFraction(millpond_pool* pool);
  std::size_t ComputeLimit(std::size_t current_limit) const;
  millpond_pool* GetUncachedPool();
  millpond_status AllocateFromTarget(const MemPools::Target& target, BlockEntry& entry,
                                     void*& pointer);
  millpond_status AllocateFromNative(const BlockEntry& entry, void*& pointer);
  void* HandleAllocationFailure(millpond_status status, BlockEntry& entry);
  void* AllocateFromOomPools(BlockEntry& entry);
  void RegisterBlock(void* pointer, const BlockEntry& entry);
  void RecordBlockEvent(bool is_allocation, void* pointer, const BlockEntry& entry);
  millpond_statistics ReadPoolStatistics();
  std::vector<caching::SegmentInfo> ListSegments(std::vector<millpond_block>& remapped_blocks);

  DeviceIndex device_;
  SharedState& shared_;
  std::atomic<millpond_pool*> pool_ = nullptr;
  BlockTracker block_tracker_;
  StreamAttachments attachments_;
  NativePools native_pools_;
  MemPools mem_pools_;

  std::recursive_mutex mutex_;
  millpond_pool* uncached_pool_ = nullptr;
  std::atomic<double> fraction_;
  double total_bytes_ = 0;
  std::atomic<std::size_t> native_bytes_ = 0;
  std::atomic<bool> has_native_limit_ =
      true;  // The native allocator reads a fraction from the environment.
  // The `limit` option as the user set it. A fraction can only lower the effective limit.
  std::atomic<std::size_t> configured_limit_ = MILLPOND_UNSET;
  std::atomic<std::size_t> applied_limit_ = MILLPOND_UNSET;
  std::map<MempoolId_t, c10::CachingAllocator::Stat> private_bytes_;
};

}  // namespace millpond::torch
