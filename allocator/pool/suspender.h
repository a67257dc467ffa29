#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "allocator/memory/pool_memory.h"
#include "allocator/pages/host_store.h"
#include "allocator/pool/reclaimer.h"
#include "millpond/suspend.h"

namespace millpond::internal {

// Implements Pool::Suspend and Pool::Resume. Every step that can fail precedes the release of the
// previous copy of the data. Thread-safe.
class Suspender {
 public:
  Suspender(PoolMemory& memory, CentralCache& cache)
      : memory_(memory), cache_(cache), store_(memory.device().context()) {}

  SuspendResult Suspend(const SuspendOptions& options);
  void Resume(const ResumeOptions& options, Reclaimer reclaimer);
  // Frees all host memory. Requires a DriverScope.
  void Close();

 private:
#define MILLPOND_LOCKED ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_)

  // Runs `operation` under the mutex, on an idle device and while no capture can be announced.
  void RunExclusively(const char* name, absl::FunctionRef<void()> operation)
      ABSL_LOCKS_EXCLUDED(mutex_);
  SuspendResult SuspendTags(const std::map<TagIndex, SuspendAction>& actions) MILLPOND_LOCKED;
  std::optional<PoolMemory::ResumeFailure> ResumeTags(std::vector<TagIndex> tags,
                                                      const ResumeOptions& options) MILLPOND_LOCKED;
  void EndSuspension(TagIndex tag) MILLPOND_LOCKED;
  void FreeUnusedHostMemory() MILLPOND_LOCKED;

#undef MILLPOND_LOCKED

  PoolMemory& memory_;
  CentralCache& cache_;
  Mutex mutex_;  // Acquired before the mapping mutex. No callback runs under it.
  HostStore store_ ABSL_GUARDED_BY(mutex_);
  // One for each suspended tag. That of a discarded tag is empty.
  std::map<TagIndex, HostImage> images_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace millpond::internal
