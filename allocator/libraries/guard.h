#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "allocator/pool/pool_impl.h"
#include "millpond/guard.h"

namespace millpond::internal {

// Runs a library call. If it fails for lack of memory, runs the pool's reclaim stages and retries.
class Guard {
 public:
  explicit Guard(PoolImpl& impl) : impl_(impl) {}

  template <typename Call>
  void Run(const GuardedCall& call, bool in_capture, const Call& invoke) {
    if (const int status = invoke(); status != 0) Recover(call, in_capture, status, invoke);
  }
  // Handles a call whose first attempt returned `status`.
  void Recover(const GuardedCall& call, bool in_capture, int status,
               const std::function<int()>& invoke);
  // For a call that has allocated from the driver, which does not enforce the quota. Throws
  // OutOfMemory if the process cannot get back within it.
  void ReclaimOverQuota(const GuardedCall& call, bool in_capture);

  std::uint64_t retries() const { return retries_; }

 private:
  PoolImpl& impl_;
  std::atomic<std::uint64_t> retries_ = 0;
};

// CudnnStatus plus cuDNN's last error string and, for a version mismatch, its path and versions.
LibraryStatus ExplainCudnnStatus(int status);

}  // namespace millpond::internal
