// Locks that Clang's thread-safety analysis understands. Distributions build absl::Mutex with
// deadlock detection, which is too slow for the allocation paths.
#pragma once

#include <atomic>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace millpond::internal {

// The lower-case method names are those that std::condition_variable_any requires.
template <typename StandardMutex>
class ABSL_LOCKABLE AnnotatedMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  StandardMutex mutex_;
};

using Mutex = AnnotatedMutex<std::mutex>;
using RecursiveMutex = AnnotatedMutex<std::recursive_mutex>;

// For critical sections of a few nanoseconds. It costs half as much as a mutex, because unlocking
// is a plain store. Waiters back off and then sleep, so a descheduled holder wastes no core.
class ABSL_LOCKABLE SpinLock {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (is_locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      LockContended();
    }
  }
  void unlock() ABSL_UNLOCK_FUNCTION() { is_locked_.store(false, std::memory_order_release); }

 private:
  void LockContended();

  std::atomic<bool> is_locked_ = false;
};

template <typename Lock>
class ABSL_SCOPED_LOCKABLE ScopedLock {
 public:
  explicit ScopedLock(Lock& lock) ABSL_EXCLUSIVE_LOCK_FUNCTION(lock) : lock_(lock) { lock.lock(); }
  ScopedLock(const ScopedLock&) = delete;
  ScopedLock& operator=(const ScopedLock&) = delete;
  ~ScopedLock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }

 private:
  Lock& lock_;
};

using MutexLock = ScopedLock<Mutex>;
using SpinLockHolder = ScopedLock<SpinLock>;

// Clang recognizes a scoped release only by this attribute, for which Abseil has no macro.
#if ABSL_HAVE_ATTRIBUTE(release_capability)
#define MILLPOND_RELEASE(...) __attribute__((release_capability(__VA_ARGS__)))
#else
#define MILLPOND_RELEASE(...)
#endif

// Releases a held spin lock for a scope, around a call that can block.
class ABSL_SCOPED_LOCKABLE SpinLockReleaser {
 public:
  explicit SpinLockReleaser(SpinLock& lock) MILLPOND_RELEASE(lock) : lock_(lock) { lock.unlock(); }
  SpinLockReleaser(const SpinLockReleaser&) = delete;
  SpinLockReleaser& operator=(const SpinLockReleaser&) = delete;
  ~SpinLockReleaser() MILLPOND_RELEASE() { lock_.lock(); }

 private:
  SpinLock& lock_;
};

}  // namespace millpond::internal
