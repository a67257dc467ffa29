// The process's control socket: one listener and one thread, which serve every pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "allocator/base/mutex.h"
#include "allocator/ipc/addresses.h"
#include "allocator/memory/pool_memory.h"

namespace millpond::internal {

// 0 until the socket is open.
ServerId GetOwnServerId();

// Serves the requests that need a higher layer. It throws to send an ErrorResponse.
using ControlHandler = IpcMessage (*)(const IpcMessage& request);

// Makes one pool reachable through the control socket, without keeping it alive.
class PoolEndpoint {
 public:
  PoolEndpoint(PoolMemory& memory, CentralCache& cache, ControlHandler handler);
  PoolEndpoint(const PoolEndpoint&) = delete;
  PoolEndpoint& operator=(const PoolEndpoint&) = delete;
  ~PoolEndpoint() { Close(); }

  // Starts the server if needed. Throws std::system_error if the socket cannot be opened.
  void Open();
  // Without the socket, the pool works but other processes cannot reach it.
  void TryOpen();
  // Returns once the server thread has left the pool. Requests no longer reach it.
  void Close();

  // Returns once no release is running. None runs until the pool has allocated again.
  void DisableDriverCalls();
  // For driver calls on the server thread. Returns whether `body` has run.
  bool RunIfDriverCallsEnabled(absl::FunctionRef<void()> body);

  PoolMemory& memory() { return memory_; }
  CentralCache& cache() { return cache_; }
  std::uint64_t id() const { return id_; }
  bool is_default() const { return is_default_; }
  void MarkDefault() { is_default_ = true; }

  // For the server thread. Both return 0 if the pool is on another device, or keeps its cache.
  std::size_t GetReleasableBytes(const DeviceUuid& device);
  std::size_t ReleaseCache(const DeviceUuid& device, std::size_t bytes);

 private:
  bool AreDriverCallsDisabled() ABSL_EXCLUSIVE_LOCKS_REQUIRED(release_mutex_);
  bool MayRelease(const DeviceUuid& device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(release_mutex_);

  PoolMemory& memory_;
  CentralCache& cache_;
  const ControlHandler handler_;
  const std::uint64_t id_;
  std::atomic<bool> is_default_ = false;
  Mutex registration_mutex_;
  std::optional<std::uint64_t> registration_ ABSL_GUARDED_BY(registration_mutex_);
  Mutex release_mutex_;
  std::optional<std::uint64_t> allocation_count_when_disabled_ ABSL_GUARDED_BY(release_mutex_);
  std::size_t releasable_bytes_ ABSL_GUARDED_BY(release_mutex_) = 0;
  Deadline releasable_bytes_expiry_ ABSL_GUARDED_BY(release_mutex_);
};

// Calls `visitor` for each open endpoint, in order of creation.
using EndpointVisitor = std::function<void(PoolEndpoint&)>;
void VisitEndpoints(const EndpointVisitor& visitor);

}  // namespace millpond::internal
