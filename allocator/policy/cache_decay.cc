#include "allocator/policy/cache_decay.h"

#include <algorithm>

#include "allocator/base/arithmetic.h"
#include "allocator/policy/tuning.h"

namespace millpond::internal {
namespace {

std::size_t GetTolerance(std::size_t bytes) {
  return std::max(bytes / kDecayToleranceDivisor, kMinDecayToleranceBytes);
}

std::size_t Scale(std::size_t bytes, std::size_t numerator, std::size_t denominator) {
  return static_cast<std::size_t>(static_cast<double>(bytes) * static_cast<double>(numerator) /
                                  static_cast<double>(denominator));
}

}  // namespace

void CacheDecay::AddSample(const Sample& sample, double idle_seconds) {
  idle_seconds_ = idle_seconds;
  const double now = sample.time_seconds;
  const double history_seconds = kWindowPerRecurrence * kMaxRecurrencePerIdlePeriod * idle_seconds;
  while (!peaks_.empty() && now - peaks_.front().time_seconds > history_seconds) peaks_.pop_front();
  UpdateRecurrence(sample);
  while (!peaks_.empty() && peaks_.back().bytes <= sample.peak_allocated_bytes) peaks_.pop_back();
  peaks_.push_back({now, sample.peak_allocated_bytes});

  if (sample.has_allocated) last_allocation_seconds_ = now;
  RecordRelease(SaturatingSubtract(latest_.reserved_bytes, sample.reserved_bytes));
  supported_peak_bytes_ = std::max(supported_peak_bytes_, sample.peak_allocated_bytes);
  latest_ = sample;
}

void CacheDecay::RecordRelease(std::size_t released_bytes) {
  const std::size_t remaining_bytes = SaturatingSubtract(latest_.reserved_bytes, released_bytes);
  if (remaining_bytes == latest_.reserved_bytes) return;
  supported_peak_bytes_ = Scale(supported_peak_bytes_, remaining_bytes, latest_.reserved_bytes);
  latest_.reserved_bytes = remaining_bytes;
}

void CacheDecay::UpdateRecurrence(const Sample& sample) {
  const double now = sample.time_seconds;
  const double max_interval = kMaxRecurrencePerIdlePeriod * idle_seconds_;
  if (now - recurrence_time_seconds_ > kWindowPerRecurrence * max_interval) recurrence_seconds_ = 0;
  const std::size_t bytes = sample.peak_allocated_bytes;
  const auto similar = std::find_if(peaks_.rbegin(), peaks_.rend(), [&](const Peak& peak) {
    return peak.bytes + GetTolerance(bytes) >= bytes;
  });
  // A match with the previous sample is no recurrence, however late this sample is.
  if (similar == peaks_.rend() || similar == peaks_.rbegin()) return;
  const double interval = now - similar->time_seconds;
  if (interval > max_interval || interval * kWindowPerRecurrence < recurrence_seconds_) return;
  recurrence_seconds_ = std::max(recurrence_seconds_, interval);
  recurrence_time_seconds_ = now;
}

std::size_t CacheDecay::GetPeakSince(double time_seconds) const {
  return std::ranges::lower_bound(peaks_, time_seconds, {}, &Peak::time_seconds)->bytes;
}

double CacheDecay::GetWindowSeconds(bool is_device_nearly_full) const {
  return std::max(idle_seconds_ / (is_device_nearly_full ? kNearlyFullWindowDivisor : 1),
                  kWindowPerRecurrence * recurrence_seconds_);
}

std::size_t CacheDecay::GetBytesToKeep(bool is_device_nearly_full) const {
  const std::size_t reserved_bytes = latest_.reserved_bytes;
  const double window_start = latest_.time_seconds - GetWindowSeconds(is_device_nearly_full);
  const std::size_t peak_bytes = GetPeakSince(window_start);
  if (last_allocation_seconds_ < window_start) return std::min(peak_bytes, reserved_bytes);
  if (peak_bytes >= supported_peak_bytes_) return reserved_bytes;
  const std::size_t needed_bytes = Scale(reserved_bytes, peak_bytes, supported_peak_bytes_);
  // A running job's peak varies from step to step, and must not cause a release each time.
  return needed_bytes + GetTolerance(reserved_bytes) < reserved_bytes ? needed_bytes
                                                                      : reserved_bytes;
}

}  // namespace millpond::internal
