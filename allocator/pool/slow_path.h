#pragma once

#include <cstddef>
#include <optional>

#include "allocator/memory/pool_memory.h"
#include "allocator/pool/reclaimer.h"

namespace millpond::internal {

// Serves one cache miss by reusing free blocks, remapping free pages or growing the pool. When none
// of those is possible, it runs the Reclaimer's next stage and tries again.
class SlowPath {
 public:
  SlowPath(PoolMemory& memory, CentralCache& cache, Reclaimer& reclaimer,
           const AllocationRequest& request, CacheMiss& miss);

  // Returns null only for an optional request. Call it with no lock held.
  void* Allocate();

 private:
#define MILLPOND_LOCKED ABSL_EXCLUSIVE_LOCKS_REQUIRED(memory_.mapping_mutex)

  void* RunStages();
  void* RunGrowthStages() MILLPOND_LOCKED;

  // The stages, in order.
  void* ReuseCompletedBlocks();
  void* AllocateDedicated() MILLPOND_LOCKED;
  void* GrowWithinTarget() MILLPOND_LOCKED;
  bool ReleaseOversizedPages() MILLPOND_LOCKED;
  void* RemapOrWaitRateLimited() MILLPOND_LOCKED;
  void* GrowWithinLimit() MILLPOND_LOCKED;
  void* RemapOrWaitUnlimited() MILLPOND_LOCKED;

  // After the Reclaimer's last stage. In slow_path_overflow.cc.
  void* OverflowToHost();

  // The steps that stages consist of.
  void* ReuseCompletedBlock(SizeCategory category,
                            PollReason reason = PollReason::kMissAboveTarget);
  void* Grow(WaitCost max_wait_cost, std::size_t max_growth_bytes) MILLPOND_LOCKED;
  void* Remap(WaitCost max_wait_cost, std::size_t max_growth_bytes,
              bool can_create_mapping) MILLPOND_LOCKED;
  bool MapMemory(const GrowthRange& range) MILLPOND_LOCKED;

  GrowthInputs GetGrowthInputs() MILLPOND_LOCKED;
  const MemoryBudget& GetBudget() MILLPOND_LOCKED;
  std::size_t GetAvailableBytes() MILLPOND_LOCKED;
  // Whether the pool may grow by `bytes`. Records the attempt.
  bool CanGrow(std::size_t bytes) MILLPOND_LOCKED;
  // Small requests and segments have no target size, and are never remapped.
  bool uses_large_pages() const { return !IsSmall(miss_.category) && !memory_.uses_segments(); }

#undef MILLPOND_LOCKED

  PoolMemory& memory_;
  CentralCache& cache_;
  Reclaimer& reclaimer_;
  const AllocationRequest& request_;
  CacheMiss& miss_;
  ReclaimRequest reclaim_request_;
  bool can_remap_;
  WaitCost max_wait_cost_ = kEventAfterFree;  // kNoWait if the stream cannot wait for an event.

  // These describe the current pass through the stages.
  std::optional<MemoryBudget> budget_;
  std::size_t peak_demand_ = 0;
  std::size_t bytes_below_target_ = 0;
  std::size_t min_growth_bytes_ = 0;       // The least growth that would have served the request.
  std::size_t rejected_growth_bytes_ = 0;  // The least growth that the driver rejected, or 0.
  bool should_repeat_stages_ = false;
};

}  // namespace millpond::internal
