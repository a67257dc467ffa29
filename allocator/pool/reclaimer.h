#pragma once

#include <cstddef>
#include <set>
#include <span>
#include <string>

#include "allocator/base/callback_list.h"
#include "allocator/ipc/peers.h"
#include "allocator/memory/pool_memory.h"

namespace millpond::internal {

// The callbacks of the free function OnPressure, which serve every pool.
CallbackList<PressureCallback>& GetProcessWideCallbacks();

struct ReclaimRequest {
  std::size_t requested_bytes = 0;
  std::size_t missing_bytes = 0;  // How much more must become available.
  bool is_capturing = false;
  bool is_optional = false;
  // False for MakeRoom and guarded calls, whose memory comes from the driver and ignores `limit`.
  bool is_for_pool = true;
  // A category whose free pages the request can use already, so that releasing them gains little.
  std::optional<SizeCategory> usable_category = std::nullopt;
  std::string failed_call{};  // For a guarded call, whose sizes are estimates.
  bool was_retried = true;
  bool can_overflow = false;  // Options::host_overflow applies to it.
};

// Makes memory available for one request that the pool could not serve. The caller alternates
// between RunNextStage and retrying its request. Call it with no lock held. It creates its own
// DriverScope, so that callbacks run in the caller's context.
class Reclaimer {
 public:
  Reclaimer(PoolMemory& memory, CentralCache& cache, EventDispatcher& events,
            CallbackList<PressureCallback>& callbacks)
      : memory_(memory), cache_(cache), events_(events), callbacks_(callbacks) {}

  // Runs the cheapest stage that can still make progress. False if there is none.
  bool RunNextStage(const ReclaimRequest& request);
  bool can_use_headroom() const { return can_use_headroom_; }

  // Counts and reports the failure. `attempted_stages` are the caller's own.
  [[noreturn]] void ThrowOutOfMemory(const ReclaimRequest& request, StageSet attempted_stages = {});

 private:
  bool ReleaseFreePages(const ReclaimRequest& request);
  bool EnableDeviceHeadroom(const ReclaimRequest& request);
  bool WaitForUnrecordedUses(const ReclaimRequest& request);
  bool ReleaseIdleResources(const ReclaimRequest& request);
  bool RunPressureCallback(const ReclaimRequest& request);
  bool WaitForPendingFrees(const ReclaimRequest& request);
  bool RepeatPressureCallbacks(const ReclaimRequest& request);
  bool EnableHeadroom(const ReclaimRequest& request);
  bool IncludeUsableCategory(const ReclaimRequest& request);
  bool RequestFromOtherProcesses(const ReclaimRequest& request);

  struct ReleaseSource {
    std::shared_ptr<PoolMemory> pool;
    PageRelease release;
  };
  std::vector<ReleaseSource> ListReleaseSources(const ReclaimRequest& request);
  bool has_run_callbacks() const { return cursor_ != 0 || process_wide_cursor_ != 0; }
  void RecordStage(SlowPathStage stage);

  PoolMemory& memory_;
  CentralCache& cache_;
  EventDispatcher& events_;
  CallbackList<PressureCallback>& callbacks_;
  StageSet attempted_stages_;
  bool can_use_headroom_ = false;
  bool includes_usable_category_ = false;
  bool has_released_idle_resources_ = false;
  std::uint64_t cursor_ = 0;
  std::uint64_t process_wide_cursor_ = 0;
  std::size_t allocated_bytes_before_callbacks_ = 0;
  std::size_t free_bytes_before_callbacks_ = 0;
  std::set<const PoolMemory*> synchronized_pools_;  // Since the latest callback.
  int peer_attempt_count_ = 0;
  Deadline::duration remaining_peer_timeout_ = kPeerTimeout;
};

}  // namespace millpond::internal
