#pragma once

#include <optional>

#include "bindings/preload/devices.h"

namespace millpond::preload {

// A pool block that was returned from cuMemAlloc or cuMemAllocPitch.
struct SynchronousBlock {
  CUdeviceptr address = 0;
  std::size_t size = 0;
  void* block = nullptr;  // `address` as a pointer, for the pool's methods.
  DeviceRecord* record = nullptr;
  std::uint64_t id = 0;
};

void InsertSynchronousBlock(SynchronousBlock block);
std::optional<SynchronousBlock> FindSynchronousBlockContaining(CUdeviceptr address);
std::optional<SynchronousBlock> ExtractSynchronousBlock(CUdeviceptr address);
std::vector<void*> ExtractSynchronousBlocks(const DeviceRecord& record);

}  // namespace millpond::preload
