#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "allocator/base/mutex.h"
#include "bindings/preload/handlers.h"
#include "millpond/pool.h"

namespace millpond::preload {

inline constexpr int kMaxDeviceCount = 64;

// A device whose primary context the program uses.
struct DeviceRecord {
  Pool& pool;
  CUcontext context;
  std::atomic<std::uint64_t> peer_mask = 0;  // Bit i is set if device i has peer access.
  // A device reset destroyed memory that the pool still tracks, so calls bypass the pool.
  std::atomic<bool> is_invalidated = false;
  internal::Mutex mutex;
  // Blocks that the program has freed and a peer device may still be using.
  std::vector<void*> deferred_frees ABSL_GUARDED_BY(mutex);

  CUdevice device() const { return pool.device().ordinal(); }
  void DeferFree(void* block) {
    const internal::MutexLock lock(mutex);
    deferred_frees.push_back(block);
  }
  std::vector<void*> ExtractDeferredFrees() {
    const internal::MutexLock lock(mutex);
    return std::exchange(deferred_frees, {});
  }
};

// Returns null unless `context` is a primary context. Can create the device's pool, but never
// creates a context.
DeviceRecord* FindDeviceByContext(CUcontext context);
DeviceRecord* FindCurrentDevice();
DeviceRecord& GetDeviceRecord(CUdevice device);
// Lists the records created so far, except invalidated ones.
std::vector<DeviceRecord*> ListDeviceRecords();
// Lists the devices whose primary context is active.
std::vector<CUdevice> ListActiveDevices();

CUcontext GetCurrentContext();
void GrantPeerAccess(DeviceRecord& owner, CUdevice peer);

// Returns the device with an allocated block at `pointer`, or null.
DeviceRecord* FindOwningDevice(CUdeviceptr pointer);
// Frees a pointer that is not an allocated block. Returns CUDA_ERROR_INVALID_VALUE if it lies in a
// pool's cuMemAlloc segment, which the driver would otherwise free.
CUresult FreeUnknownPointer(Call& call, CUdeviceptr pointer);

inline void* ToPointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
inline CUdeviceptr ToAddress(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace millpond::preload
