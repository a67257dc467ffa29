#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "allocator/base/callback_list.h"
#include "allocator/base/mutex.h"
#include "allocator/driver/context.h"
#include "allocator/streams/capture_tracker.h"
#include "millpond/device.h"

namespace millpond::internal {

class PoolMemory;

// What the process's pools share for one device's memory, or for its pinned host memory.
class DeviceState {
 public:
  static std::shared_ptr<DeviceState> Open(Device device, Memory memory);
  DeviceState(Device device, Memory memory, std::shared_ptr<CaptureTracker> captures);

  Device device() const { return device_; }
  Memory memory() const { return memory_; }
  bool is_host() const { return memory_ == Memory::kPinnedHost; }
  const Context& context() const { return context_; }
  const std::array<char, 16>& uuid() const { return uuid_; }
  std::size_t total_bytes() const { return total_bytes_; }
  CaptureTracker& captures() { return *captures_; }

  // Over all pools.
  std::size_t reserved_bytes() const { return reserved_bytes_; }
  void AddReservedBytes(std::size_t bytes) { reserved_bytes_ += bytes; }
  void RemoveReservedBytes(std::size_t bytes) { reserved_bytes_ -= bytes; }

  // Each destroys idle objects that hold device memory, such as library handles, and sets the flag
  // if there were any.
  using IdleResourceReleaser = std::function<void(bool* has_released)>;
  CallbackList<IdleResourceReleaser>& idle_resource_releasers() { return idle_resource_releasers_; }
  bool ReleaseIdleResources();

  void AddPool(const std::shared_ptr<PoolMemory>& pool);
  std::vector<std::shared_ptr<PoolMemory>> ListPoolsExcept(const PoolMemory& pool);

 private:
  friend class PoolMemory;

  const Device device_;
  const Memory memory_;
  const Context context_;
  const std::array<char, 16> uuid_ = context_.ReadUuid();
  std::size_t total_bytes_ = 0;
  const std::shared_ptr<CaptureTracker> captures_;  // Shared by both kinds of memory.
  CallbackList<IdleResourceReleaser> idle_resource_releasers_;
  Mutex mapping_mutex_;  // See PoolMemory::mapping_mutex.
  // The process's memory outside pools when a quota's `limit` first applied. PoolMemory accesses it
  // under the mapping mutex.
  std::optional<std::size_t> context_bytes_;
  bool has_warned_of_fraction_ = false;  // Also under the mapping mutex.
  std::atomic<std::size_t> reserved_bytes_ = 0;
  Mutex pools_mutex_;
  std::vector<std::weak_ptr<PoolMemory>> pools_ ABSL_GUARDED_BY(pools_mutex_);
};

}  // namespace millpond::internal
