#pragma once

#include "bindings/preload/devices.h"

namespace millpond::preload {

// Returns the device whose Millpond pool replaces `pool`. Returns null if `pool` is exportable, has
// a maximum size or is not in device memory.
DeviceRecord* FindDeviceForDriverPool(CUmemoryPool pool);
// Like FindDeviceForDriverPool, for the pool that cuMemAllocAsync uses on `record`'s device.
DeviceRecord* FindDeviceForCurrentPool(DeviceRecord& record);

}  // namespace millpond::preload
