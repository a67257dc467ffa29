#include "allocator/memory/device_state.h"

#include <map>

#include "allocator/platform/process.h"

namespace millpond::internal {

std::shared_ptr<DeviceState> DeviceState::Open(Device device, Memory memory) {
  struct Registry {
    Mutex mutex;
    std::map<std::pair<int, Memory>, std::weak_ptr<DeviceState>> states ABSL_GUARDED_BY(mutex);
  };
  RequireUsableCuda();
  // Never destroyed, since the destructor of a static object may still create a pool.
  static auto& registry = *new Registry;
  const MutexLock lock(registry.mutex);
  std::weak_ptr<DeviceState>& entry = registry.states[{device.ordinal(), memory}];
  std::shared_ptr<DeviceState> state = entry.lock();
  if (state != nullptr) return state;
  const Memory other_memory = memory == Memory::kDevice ? Memory::kPinnedHost : Memory::kDevice;
  const std::shared_ptr<DeviceState> other =
      registry.states[{device.ordinal(), other_memory}].lock();
  entry = state = std::make_shared<DeviceState>(
      device, memory,
      other != nullptr ? other->captures_ : std::make_shared<CaptureTracker>(device.ordinal()));
  return state;
}

DeviceState::DeviceState(Device device, Memory memory, std::shared_ptr<CaptureTracker> captures)
    : device_(device), memory_(memory), context_(device.ordinal()), captures_(std::move(captures)) {
  const DriverScope scope(context_);
  total_bytes_ = is_host() ? GetHostMemoryBytes() : Context::ReadMemory().total;
}

bool DeviceState::ReleaseIdleResources() {
  bool has_released = false;
  for (std::uint64_t cursor = 0; idle_resource_releasers_.CallNext(cursor, &has_released);) {
  }
  return has_released;
}

void DeviceState::AddPool(const std::shared_ptr<PoolMemory>& pool) {
  const MutexLock lock(pools_mutex_);
  std::erase_if(pools_, [](const auto& entry) { return entry.expired(); });
  pools_.push_back(pool);
}

std::vector<std::shared_ptr<PoolMemory>> DeviceState::ListPoolsExcept(const PoolMemory& pool) {
  const MutexLock lock(pools_mutex_);
  std::vector<std::shared_ptr<PoolMemory>> others;
  for (const auto& entry : pools_) {
    if (auto other = entry.lock(); other != nullptr && other.get() != &pool) {
      others.push_back(std::move(other));
    }
  }
  return others;
}

}  // namespace millpond::internal
