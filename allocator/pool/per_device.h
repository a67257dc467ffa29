#pragma once

#include <array>
#include <atomic>

#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "allocator/base/mutex.h"
#include "allocator/platform/process.h"

namespace millpond::internal {

template <typename T>
std::atomic<T*>& GetDeviceSlot(Device device) {
  constexpr int kMaxDeviceCount = 256;
  static std::array<std::atomic<T*>, kMaxDeviceCount> slots{};
  if (device.ordinal() < 0 || device.ordinal() >= kMaxDeviceCount) {
    ThrowInvalidArgument(absl::StrCat("There is no GPU ", device.ordinal(), "."));
  }
  return slots.at(device.ordinal());
}

// Returns the process's one T for a device, created on first use. It is never destroyed, since the
// destructors of static objects may use it after the driver has shut down.
template <typename T, typename Create>
T& GetOrCreatePerDevice(Device device, const Create& create) {
  static Mutex creation_mutex;
  std::atomic<T*>& slot = GetDeviceSlot<T>(device);
  if (slot == nullptr) {
    RequireUsableCuda();
    const MutexLock lock(creation_mutex);
    if (slot == nullptr) slot = create();
  }
  return *slot;
}

}  // namespace millpond::internal
