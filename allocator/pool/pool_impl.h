#pragma once

#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "allocator/base/callback_list.h"
#include "allocator/cache/central_cache.h"
#include "allocator/ipc/control_server.h"
#include "allocator/memory/pool_memory.h"
#include "allocator/platform/process.h"
#include "allocator/pool/control_requests.h"
#include "allocator/pool/idle_releaser.h"
#include "allocator/pool/reclaimer.h"
#include "allocator/pool/suspender.h"

namespace millpond::internal {

// For queries, which also work during exit. A forked child may have inherited a held lock.
inline void RequireNotForkedChild() {
  if (process_state == ProcessState::kForkedChild) RequireUsableCuda();
}

// Owns a pool's components, and implements the operations that involve several of them. The public
// classes call the others directly on the component, each of which is thread-safe.
class PoolImpl {
 public:
  PoolImpl(Device device, Memory memory);

  [[gnu::always_inline]] void* Allocate(std::size_t bytes, CUstream stream, bool is_optional,
                                        Client client = {}) {
    if (bytes - 1 < kLargestRequest && IsCudaUsable()) [[likely]] {
      if (void* block = cache_.TryAllocateFast(bytes, stream, client)) return block;
    }
    return Allocate({bytes, stream, is_optional, client});
  }
  void* Allocate(const AllocationRequest& request);
  void* AllocateShareable(std::size_t bytes, CUstream stream, Sharing sharing);

  [[gnu::always_inline]] void Free(void* pointer, CUstream stream) {
    // After a fork or the driver's shutdown, a free does nothing.
    if (pointer == nullptr || !IsCudaUsable()) [[unlikely]] {
      return;
    }
    if (!cache_.TryFreeFast(pointer, stream)) FreeSlowPath(pointer, stream);
  }
  void FreeBound(void* pointer);
  void FreeAfterDevice(void* pointer, bool records_context_event);

  // Returns the released bytes. With `should_synchronize` it also waits for pending frees.
  std::size_t Trim(std::size_t keep_bytes, bool should_synchronize);
  void MakeRoom(std::size_t bytes);
  void UpdateOptions(absl::FunctionRef<void(OptionState&)> update);
  // The first step of UpdateOptions, which neither waits nor releases.
  PoolMemory::OptionChange ApplyOptions(absl::FunctionRef<void(OptionState&)> update);
  void EnablePeerAccess(Device peer);
  void PrepareForReset();
  // Returns false, and releases only free pages, if a graph or an open capture prevents closing.
  bool Close() noexcept;

  // For one request, or one guarded call.
  Reclaimer CreateReclaimer() { return {memory_, cache_, events_, pressure_callbacks_}; }

  DeviceState& device() { return *device_; }
  EventDispatcher& events() { return events_; }
  CentralCache& cache() { return cache_; }
  PoolMemory& memory() { return memory_; }
  Suspender& suspender() { return suspender_; }
  PoolEndpoint& endpoint() { return endpoint_; }
  CallbackList<PressureCallback>& pressure_callbacks() { return pressure_callbacks_; }

 private:
  void FreeSlowPath(void* pointer, CUstream stream);
  void ReleaseAfterFree(bool is_capturing);
  void ShrinkToLimit();
  void StartIdleReleaser();
  void StopBackgroundReleases();

  const std::shared_ptr<DeviceState> device_;
  EventDispatcher events_;
  CentralCache cache_;
  PoolMemory memory_;
  CallbackList<PressureCallback> pressure_callbacks_;
  std::atomic<std::int64_t> calls_until_shrink_ = 0;
  std::atomic<bool> is_idle_releaser_stopped_ = false;
  Suspender suspender_{memory_, cache_};
  PoolEndpoint endpoint_{memory_, cache_, HandleControlRequest};
  IdleReleaser idle_releaser_{memory_, cache_};
};

}  // namespace millpond::internal
