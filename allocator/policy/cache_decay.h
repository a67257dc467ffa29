#pragma once

#include <cstddef>
#include <deque>

namespace millpond::internal {

// Decides how many reserved bytes a pool keeps, from the recent peak of its allocated bytes. Memory
// above that peak is released even while the job runs. A peak that has recurred lengthens the
// window, so a job with long steps or evaluation pauses does not release and regrow each time.
class CacheDecay {
 public:
  struct Sample {
    double time_seconds = 0;
    std::size_t peak_allocated_bytes = 0;  // Since the previous sample.
    std::size_t reserved_bytes = 0;
    bool has_allocated = false;  // Since the previous sample.
  };

  // `idle_seconds` is the option of that name, and is positive.
  void AddSample(const Sample& sample, double idle_seconds);

  // Call it after a release, since the pool may grow again before the next sample.
  void RecordRelease(std::size_t released_bytes);

  // The reserved bytes to keep as of the latest sample: never more than it reported.
  std::size_t GetBytesToKeep(bool is_device_nearly_full) const;

 private:
  struct Peak {
    double time_seconds = 0;
    std::size_t bytes = 0;
  };

  void UpdateRecurrence(const Sample& sample);
  std::size_t GetPeakSince(double time_seconds) const;
  double GetWindowSeconds(bool is_device_nearly_full) const;

  double idle_seconds_ = 0;
  Sample latest_;
  double last_allocation_seconds_ = 0;
  // Each peak is the largest sample from its time on, so `bytes` decreases along the deque.
  std::deque<Peak> peaks_;
  // The longest recent interval between two similar peaks, and when it was last observed.
  double recurrence_seconds_ = 0;
  double recurrence_time_seconds_ = 0;
  // The peak that needed the current reserved bytes. The ratio of the two is the job's
  // fragmentation, which a release preserves so that a steady job makes no memory call.
  std::size_t supported_peak_bytes_ = 0;
};

}  // namespace millpond::internal
