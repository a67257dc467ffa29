#pragma once

#include <chrono>
#include <string_view>
#include <vector>

#include "allocator/base/mutex.h"
#include "millpond/control.h"
#include "millpond/error.h"

namespace millpond::internal {

// The latest failures of one pool, for `millpond ps`.
class FailureHistory {
 public:
  void Add(const OutOfMemory& failure) {
    const std::string_view message = failure.what();
    const MutexLock lock(mutex_);
    if (records_.size() == kMaxRecordCount) records_.erase(records_.begin());
    records_.push_back({std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()),
                        failure.shortage().requested_bytes,
                        std::string(message.substr(0, message.find('\n')))});
  }

  std::vector<FailureRecord> List() {
    const MutexLock lock(mutex_);
    return records_;
  }

 private:
  static constexpr std::size_t kMaxRecordCount = 8;

  Mutex mutex_;
  std::vector<FailureRecord> records_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace millpond::internal
