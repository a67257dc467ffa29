// Handlers for CUmemoryPool. A pool with default properties stays empty, and Millpond serves its
// allocations and statistics.
#include "bindings/preload/driver_pools.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>

#include "allocator/base/mutex.h"
#include "allocator/driver/api.h"
#include "bindings/preload/streams.h"

namespace millpond::preload {
namespace {

constexpr CUdevice kUnsupportedPool = -1;

struct DriverPoolTable {
  internal::Mutex mutex;
  std::map<CUmemoryPool, CUdevice> devices ABSL_GUARDED_BY(mutex);
  std::map<CUdevice, CUmemoryPool> current_pools ABSL_GUARDED_BY(mutex);
};
DriverPoolTable& driver_pools = *new DriverPoolTable;

// cuDeviceGetDefaultMemPool reserves address space, so query only devices with an active context.
CUdevice FindDefaultPool(CUmemoryPool pool) {
  static const auto get_default_pool = reinterpret_cast<PFN_cuDeviceGetDefaultMemPool_v11020>(
      internal::FindCall("cuDeviceGetDefaultMemPool", 11020));
  for (const CUdevice device : ListActiveDevices()) {
    CUmemoryPool found = nullptr;
    if (get_default_pool(&found, device) == CUDA_SUCCESS && found == pool) return device;
  }
  return kUnsupportedPool;
}

bool HasDefaultProperties(const CUmemPoolProps& properties) {
  CUmemPoolProps defaults;
  std::memset(&defaults, 0, sizeof defaults);
  defaults.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  defaults.location = {CU_MEM_LOCATION_TYPE_DEVICE, properties.location.id};
  // Compare bytes, since newer drivers use the reserved fields.
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
  return std::memcmp(&defaults, &properties, sizeof defaults) == 0;
}

}  // namespace

DeviceRecord* FindDeviceForDriverPool(CUmemoryPool pool) {
  CUdevice device = kUnsupportedPool;
  {
    const internal::MutexLock lock(driver_pools.mutex);
    const auto found = driver_pools.devices.find(pool);
    device = found != driver_pools.devices.end() ? found->second : FindDefaultPool(pool);
    if (device == kUnsupportedPool) return nullptr;
    driver_pools.devices[pool] = device;
  }
  DeviceRecord& record = GetDeviceRecord(device);
  return record.is_invalidated ? nullptr : &record;
}

DeviceRecord* FindDeviceForCurrentPool(DeviceRecord& record) {
  CUmemoryPool pool = nullptr;
  {
    const internal::MutexLock lock(driver_pools.mutex);
    const auto found = driver_pools.current_pools.find(record.device());
    if (found == driver_pools.current_pools.end()) return &record;
    pool = found->second;
  }
  return FindDeviceForDriverPool(pool);
}

CUresult CreatePool(Call& call, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  const internal::MutexLock lock(driver_pools.mutex);
  driver_pools.devices[*pool] =
      HasDefaultProperties(*properties) ? properties->location.id : kUnsupportedPool;
  return CUDA_SUCCESS;
}

CUresult DestroyPool(Call& call, CUmemoryPool pool) {
  const internal::MutexLock lock(driver_pools.mutex);
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  ++routing_epoch;
  driver_pools.devices.erase(pool);
  std::erase_if(driver_pools.current_pools,
                [&](const auto& entry) { return entry.second == pool; });
  return CUDA_SUCCESS;
}

CUresult SetPool(Call& call, CUdevice device, CUmemoryPool pool) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  const internal::MutexLock lock(driver_pools.mutex);
  driver_pools.current_pools[device] = pool;
  ++routing_epoch;
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult SetPoolForLocation(Call& call, CUmemLocation* location, CUmemAllocationType type,
                            CUmemoryPool pool) {
  const bool is_device_pool = location != nullptr &&
                              location->type == CU_MEM_LOCATION_TYPE_DEVICE &&
                              type == CU_MEM_ALLOCATION_TYPE_PINNED;
  return is_device_pool ? SetPool(call, location->id, pool) : call.Forward();
}

CUresult SetPoolAccess(Call& call, CUmemoryPool pool, const CUmemAccessDesc* access,
                       std::size_t count) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  DeviceRecord* owner = FindDeviceForDriverPool(pool);
  for (const CUmemAccessDesc& grant : std::span(access, owner != nullptr ? count : 0)) {
    if (grant.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
        grant.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
      GrantPeerAccess(*owner, grant.location.id);
    }
  }
  return CUDA_SUCCESS;
}

CUresult TrimPool(Call& call, CUmemoryPool pool, std::size_t keep_bytes) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  if (DeviceRecord* record = FindDeviceForDriverPool(pool)) record->pool.Trim(keep_bytes);
  return CUDA_SUCCESS;
}

CUresult GetPoolAttribute(Call& call, CUmemoryPool pool, CUmemPool_attribute attribute,
                          void* value) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  const auto statistic = attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? &Statistics::held_bytes
                         : attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
                             ? &Statistics::peak_held_bytes
                         : attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? &Statistics::live_bytes
                         : attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH ? &Statistics::peak_live_bytes
                                                                      : nullptr;
  if (const DeviceRecord* record = statistic != nullptr ? FindDeviceForDriverPool(pool) : nullptr) {
    *static_cast<cuuint64_t*>(value) = record->pool.statistics().*statistic;
  }
  return CUDA_SUCCESS;
}

}  // namespace millpond::preload
