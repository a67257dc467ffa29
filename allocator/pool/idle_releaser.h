#pragma once

#include <cstdint>
#include <optional>

#include "allocator/memory/pool_memory.h"
#include "allocator/policy/cache_decay.h"
#include "millpond/registration.h"

namespace millpond::internal {

// Releases the cache that a pool has not needed recently, on the background thread.
class IdleReleaser {
 public:
  IdleReleaser(PoolMemory& memory, CentralCache& cache) : memory_(memory), cache_(cache) {}

  void Start();
  // Returns once the background thread no longer uses the pool.
  void Stop();

 private:
  void ReleaseDecayedCache(double time_seconds);
  void ReleaseIdleOverflow(double time_seconds);

  PoolMemory& memory_;
  CentralCache& cache_;
  // Only the background thread uses these.
  CacheDecay decay_;
  std::uint64_t allocation_count_ = 0;
  double next_attempt_seconds_ = 0;
  double retry_interval_seconds_ = 0;
  std::uint64_t overflow_allocation_count_ = 0;
  double next_overflow_release_seconds_ = 0;

  Mutex mutex_;
  // Last, so that the task ends before the other members are destroyed.
  std::optional<Registration> task_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace millpond::internal
