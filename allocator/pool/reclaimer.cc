#include "allocator/pool/reclaimer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/diagnostics/failure_snapshot.h"
#include "allocator/platform/exceptions.h"
#include "allocator/platform/profiler_range.h"

namespace millpond::internal {
namespace {

constexpr std::size_t kMaxPinningBlockCount = 4;

// A callback that allocates must not be called again from within itself.
thread_local bool is_in_callback = false;

constexpr std::size_t kLargestBlockCount = 5;

std::size_t CountUnallocatedBytes(PoolMemory& pool) {
  const Statistics statistics = pool.GetStatistics();
  return statistics.cached_bytes + statistics.pending_bytes;
}

}  // namespace

CallbackList<PressureCallback>& GetProcessWideCallbacks() {
  static auto& callbacks = *new CallbackList<PressureCallback>;
  return callbacks;
}

bool Reclaimer::RunNextStage(const ReclaimRequest& request) {
  // Cheapest first. An optional request runs only the first.
  using Stage = std::pair<const char*, bool (Reclaimer::*)(const ReclaimRequest&)>;
  static constexpr std::array kStages = {
      Stage{"ReleaseFreePages", &Reclaimer::ReleaseFreePages},
      Stage{"EnableDeviceHeadroom", &Reclaimer::EnableDeviceHeadroom},
      Stage{"WaitForUnrecordedUses", &Reclaimer::WaitForUnrecordedUses},
      Stage{"ReleaseIdleResources", &Reclaimer::ReleaseIdleResources},
      Stage{"RunPressureCallback", &Reclaimer::RunPressureCallback},
      Stage{"WaitForPendingFrees", &Reclaimer::WaitForPendingFrees},
      Stage{"RepeatPressureCallbacks", &Reclaimer::RepeatPressureCallbacks},
      Stage{"EnableHeadroom", &Reclaimer::EnableHeadroom},
      Stage{"IncludeUsableCategory", &Reclaimer::IncludeUsableCategory},
      Stage{"RequestFromOtherProcesses", &Reclaimer::RequestFromOtherProcesses},
  };
  if (request.requested_bytes > memory_.device().total_bytes()) return false;
  return std::ranges::any_of(std::span(kStages).first(request.is_optional ? 1 : kStages.size()),
                             [&](const Stage& stage) {
                               const ProfilerRange range(stage.first);
                               return (this->*stage.second)(request);
                             });
}

void Reclaimer::RecordStage(SlowPathStage stage) {
  attempted_stages_.set(static_cast<std::size_t>(stage));
  cache_.CountStage(stage);
}

// Returns the process's other pools on the device and then this one, or none if releasing all of
// their cache would not be enough: such a request must cost no pool its cache and cause no wait.
std::vector<Reclaimer::ReleaseSource> Reclaimer::ListReleaseSources(const ReclaimRequest& request) {
  const MemoryBudget budget = memory_.GetBudget();
  const std::vector<std::shared_ptr<PoolMemory>> others = memory_.device().ListPoolsExcept(memory_);
  std::size_t obtainable_bytes = budget.available_to_process;
  for (const auto& other : others) obtainable_bytes += CountUnallocatedBytes(*other);
  if (request.is_for_pool) {
    obtainable_bytes = std::min(obtainable_bytes, budget.available_under_limit);
  }
  std::vector<ReleaseSource> sources;
  if (obtainable_bytes + CountUnallocatedBytes(memory_) < request.requested_bytes) return sources;

  PageRelease release{.bytes = request.missing_bytes, .is_capturing = request.is_capturing};
  if (!request.is_for_pool || budget.available_under_limit > budget.available_without_headroom) {
    for (const auto& other : others) sources.push_back({other, release});
  }
  if (!includes_usable_category_) release.excluded_category = request.usable_category;
  sources.push_back({{std::shared_ptr<void>(), &memory_}, release});
  return sources;
}

bool Reclaimer::ReleaseFreePages(const ReclaimRequest& request) {
  return std::ranges::any_of(ListReleaseSources(request), [this](const ReleaseSource& source) {
    if (const DriverScope scope(memory_.device().context());
        source.pool->ReleasePages(source.release) == 0) {
      return false;
    }
    RecordStage(SlowPathStage::kRelease);
    source.pool->DeliverEvents();
    return true;
  });
}

// For pinned memory the headroom stands for all of the host's memory, so it comes later.
bool Reclaimer::EnableDeviceHeadroom(const ReclaimRequest& request) {
  return !memory_.device().is_host() && EnableHeadroom(request);
}

// With unrecorded uses, a wait is the normal way in which memory passes between streams.
bool Reclaimer::WaitForUnrecordedUses(const ReclaimRequest& request) {
  return memory_.GetOptions().allow_unrecorded_uses && WaitForPendingFrees(request);
}

bool Reclaimer::ReleaseIdleResources(const ReclaimRequest& request) {
  if (request.is_capturing || std::exchange(has_released_idle_resources_, true)) return false;
  const MemoryBudget budget = memory_.GetBudget();
  // They are outside the pool, so they do not help against `limit`.
  if (request.is_for_pool && budget.available_under_limit <= budget.available_without_headroom) {
    return false;
  }
  if (!memory_.device().ReleaseIdleResources()) return false;
  RecordStage(SlowPathStage::kRelease);
  return true;
}

bool Reclaimer::RunPressureCallback(const ReclaimRequest& request) {
  if ((callbacks_.empty() && GetProcessWideCallbacks().empty()) ||
      std::exchange(is_in_callback, true)) {
    return false;
  }
  const absl::Cleanup leave_callback = [] { is_in_callback = false; };
  if (!has_run_callbacks()) {
    allocated_bytes_before_callbacks_ = memory_.GetStatistics().live_bytes;
    free_bytes_before_callbacks_ = memory_.GetBudget().device_free_bytes;
  }
  if (!callbacks_.CallNext(cursor_, request.missing_bytes) &&
      !GetProcessWideCallbacks().CallNext(process_wide_cursor_, request.missing_bytes)) {
    return false;
  }
  RecordStage(SlowPathStage::kPressureCallback);
  synchronized_pools_.clear();
  return true;
}

bool Reclaimer::WaitForPendingFrees(const ReclaimRequest& request) {
  const DriverScope scope(memory_.device().context());
  const bool has_waited =
      std::ranges::any_of(ListReleaseSources(request), [&](const ReleaseSource& source) {
        if (source.pool->WaitForFrees(source.release)) return true;
        // Once per pool, since other threads may keep freeing.
        return !request.is_capturing && synchronized_pools_.insert(source.pool.get()).second &&
               source.pool->SynchronizeContext();
      });
  if (has_waited) RecordStage(SlowPathStage::kHostWait);
  return has_waited;
}

// `missing_bytes` is an estimate, so the callbacks run again for as long as they free memory.
bool Reclaimer::RepeatPressureCallbacks(const ReclaimRequest& request) {
  if (!has_run_callbacks() ||
      (memory_.GetStatistics().live_bytes >= allocated_bytes_before_callbacks_ &&
       memory_.GetBudget().device_free_bytes <= free_bytes_before_callbacks_)) {
    return false;
  }
  cursor_ = process_wide_cursor_ = 0;
  return RunPressureCallback(request);
}

bool Reclaimer::EnableHeadroom(const ReclaimRequest& request) {
  return request.is_for_pool && !std::exchange(can_use_headroom_, true);
}

// Releasing those pages and growing again gains only their rounding.
bool Reclaimer::IncludeUsableCategory(const ReclaimRequest& request) {
  return request.is_for_pool && !std::exchange(includes_usable_category_, true);
}

bool Reclaimer::RequestFromOtherProcesses(const ReclaimRequest& request) {
  DeviceState& device = memory_.device();
  if (device.is_host() || remaining_peer_timeout_ <= Deadline::duration::zero() ||
      ++peer_attempt_count_ > kMaxPeerAttemptCount) {
    return false;
  }
  const MemoryBudget budget = memory_.GetBudget();
  std::size_t missing_bytes = request.missing_bytes;
  if (request.failed_call.empty()) {
    // This process keeps its own cache while that would not suffice, and releases it afterwards.
    std::size_t own_bytes =
        budget.device_free_bytes + memory_.CountReleasableBytes(/*is_automatic=*/false);
    for (const auto& other : device.ListPoolsExcept(memory_)) {
      own_bytes += other->CountReleasableBytes(/*is_automatic=*/false);
    }
    if (own_bytes < request.requested_bytes) {
      missing_bytes = std::min(missing_bytes, request.requested_bytes - own_bytes);
    }
  }
  std::size_t allowed_bytes =
      std::min(budget.available_under_fraction, budget.available_under_quota);
  if (request.is_for_pool) allowed_bytes = std::min(allowed_bytes, budget.available_under_limit);
  const std::size_t other_bytes =
      SaturatingSubtract(device.total_bytes(), budget.device_free_bytes + device.reserved_bytes());
  if (allowed_bytes < budget.device_free_bytes + missing_bytes || other_bytes < missing_bytes) {
    return false;
  }

  const Deadline start = Deadline::clock::now();
  // The extra bytes restore the headroom, and keep the next small requests off this stage.
  const bool has_released = RequestReleaseFromPeers({.device = device.uuid(),
                                                     .required_bytes = missing_bytes,
                                                     .extra_bytes = 2 * budget.headroom_bytes,
                                                     .timeout = remaining_peer_timeout_});
  remaining_peer_timeout_ -= Deadline::clock::now() - start;
  // Another thread may have freed a block during the wait, so the request is retried either way.
  if (!has_released) remaining_peer_timeout_ = {};
  return true;
}

void Reclaimer::ThrowOutOfMemory(const ReclaimRequest& request, StageSet attempted_stages) {
  const MemoryBudget budget = memory_.GetBudget(/*reads_process_bytes=*/true);
  cache_.CountFailure();
  events_.RecordEvent({.kind = Event::Kind::kOutOfMemory, .bytes = request.requested_bytes});

  const DeviceState& device = memory_.device();
  const std::size_t all_pools_bytes = device.reserved_bytes();
  const Statistics statistics = memory_.GetStatistics();
  Shortage shortage{.device = device.device(),
                    .requested_bytes = request.failed_call.empty() ? request.requested_bytes : 0,
                    .failed_call = request.failed_call,
                    .was_retried = request.was_retried,
                    .is_host_memory = device.is_host(),
                    .pool = statistics,
                    .card_total_bytes = device.total_bytes(),
                    .card_free_bytes = budget.device_free_bytes,
                    .other_pools_bytes = SaturatingSubtract(all_pools_bytes, statistics.held_bytes),
                    .outside_pools_bytes = budget.outside_pools_bytes,
                    .others_bytes = SaturatingSubtract(device.total_bytes(),
                                                       budget.device_free_bytes + all_pools_bytes +
                                                           budget.outside_pools_bytes.value_or(0)),
                    .bound = Bound::kCard,
                    .bound_bytes = device.total_bytes(),
                    .quota_used_bytes = budget.quota_used_bytes,
                    .largest_blocks = cache_.ListLargestBlocks(kLargestBlockCount),
                    .clients = cache_.ListClients(),
                    .in_capture = request.is_capturing};
  if (request.is_for_pool && budget.available_under_limit <= budget.available_to_process) {
    shortage.bound = Bound::kLimit;
    shortage.bound_bytes = budget.limit_bytes;
  } else if (budget.available_under_fraction <= budget.available_to_process) {
    shortage.bound = Bound::kFraction;
    shortage.bound_bytes = budget.fraction_bytes;
  } else if (budget.quota_bytes && budget.available_under_quota <= budget.available_to_process) {
    shortage.bound = Bound::kQuota;
    shortage.bound_bytes = *budget.quota_bytes;
  }
  if (request.requested_bytes > budget.available_to_pool &&
      request.requested_bytes <= budget.available_to_pool + statistics.cached_bytes) {
    shortage.pinning_blocks = memory_.ListPinningBlocks(kMaxPinningBlockCount);
  }
  if (request.can_overflow) {
    shortage.sufficient_overflow_bytes =
        memory_.GetSufficientOverflowBytes(request.requested_bytes);
  }
  attempted_stages |= attempted_stages_;
  for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
    if (attempted_stages.test(i)) shortage.tried.push_back(static_cast<SlowPathStage>(i));
  }
  const OutOfMemory failure(std::move(shortage));
  memory_.failure_history().Add(failure);
  SaveFailureSnapshot(memory_.GetOptions().oom_snapshot, failure, &memory_,
                      [this] { return memory_.GetSnapshot(); });
  ThrowWithBadAlloc(failure);
}

}  // namespace millpond::internal
