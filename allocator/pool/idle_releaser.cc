#include "allocator/pool/idle_releaser.h"

#include <algorithm>
#include <utility>

#include "allocator/platform/background_thread.h"

namespace millpond::internal {

void IdleReleaser::Stop() {
  std::optional<Registration> task;  // Ends after the lock is released.
  const MutexLock lock(mutex_);
  task.swap(task_);
}

void IdleReleaser::Start() {
  const MutexLock lock(mutex_);
  if (task_) return;
  task_ = RunPeriodically([this](double time_seconds) {
    try {
      ReleaseIdleOverflow(time_seconds);
      ReleaseDecayedCache(time_seconds);
    } catch (const std::exception&) {
      // The pool's next caller gets the same error and reports it.
      next_attempt_seconds_ = time_seconds + kMaxReleaseRetrySeconds;
    }
  });
}

void IdleReleaser::ReleaseIdleOverflow(double time_seconds) {
  if (cache_.overflow_bytes() == 0) return;
  const std::uint64_t count = cache_.GetUsage().overflow_allocation_count;
  const bool is_idle = std::exchange(overflow_allocation_count_, count) == count;
  if (is_idle && time_seconds < next_overflow_release_seconds_) return;
  next_overflow_release_seconds_ = time_seconds + kOverflowIdleSeconds;
  if (is_idle) memory_.ReleaseOverflowInBackground();
}

void IdleReleaser::ReleaseDecayedCache(double time_seconds) {
  const Options options = memory_.GetOptions();
  const std::uint64_t allocation_count = cache_.GetUsage().allocation_count;
  // The peak is read last, so that it covers the request that caused a growth.
  const std::size_t reserved_bytes = cache_.reserved_bytes();
  const CacheDecay::Sample sample{
      .time_seconds = time_seconds,
      .peak_allocated_bytes = cache_.TakePeakSample(),
      .reserved_bytes = reserved_bytes,
      .has_allocated = std::exchange(allocation_count_, allocation_count) != allocation_count};
  if (options.idle_seconds == 0) return;
  decay_.AddSample(sample, options.idle_seconds);

  const auto get_excess_bytes = [&](bool is_device_nearly_full) {
    const std::size_t kept_bytes =
        std::max(decay_.GetBytesToKeep(is_device_nearly_full), options.preallocate);
    return RoundDown(SaturatingSubtract(sample.reserved_bytes, kept_bytes), memory_.granularity());
  };
  if (get_excess_bytes(/*is_device_nearly_full=*/true) == 0) {
    next_attempt_seconds_ = retry_interval_seconds_ = 0;
    return;
  }
  if (time_seconds < next_attempt_seconds_) return;
  const DriverScope scope(memory_.device().context());
  const Context::Memory memory = Context::ReadMemory();
  const std::size_t excess_bytes =
      get_excess_bytes(memory.free < memory.total / kNearlyFullDivisor);
  if (excess_bytes == 0) return;
  // What cannot be released is in pages that allocated blocks pin, or awaits long-running work.
  const std::size_t released_bytes = memory_.ReleaseInBackground(excess_bytes);
  decay_.RecordRelease(released_bytes);
  retry_interval_seconds_ = std::clamp(released_bytes > 0 ? 0 : 2 * retry_interval_seconds_,
                                       kMinReleaseRetrySeconds, kMaxReleaseRetrySeconds);
  next_attempt_seconds_ = time_seconds + retry_interval_seconds_;
}

}  // namespace millpond::internal
