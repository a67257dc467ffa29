#include "allocator/base/mutex.h"

#include <chrono>
#include <thread>

namespace millpond::internal {
namespace {

// Each read of the lock takes its cache line from the holder, so waiters back off.
constexpr int kMinPauseCount = 16;
constexpr int kMaxPauseCount = 1024;
constexpr std::chrono::microseconds kSleepDuration{20};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void SpinLock::LockContended() {
  int pause_count = kMinPauseCount;
  do {
    if (pause_count > kMaxPauseCount) {
      std::this_thread::sleep_for(kSleepDuration);
    } else {
      for (int i = 0; i < pause_count; ++i) Pause();
      pause_count *= 2;
    }
  } while (is_locked_.load(std::memory_order_relaxed) ||
           is_locked_.exchange(true, std::memory_order_acquire));
}

}  // namespace millpond::internal
