// Handlers for calls that allocate inside the driver. On out of memory they reclaim and retry.
#include "bindings/preload/devices.h"
#include "bindings/preload/messages.h"
#include "millpond/libraries.h"
#include "millpond/quota.h"

namespace millpond::preload {

bool ReclaimWithinQuota(std::size_t bytes, std::optional<CUdevice> device) {
  if (!device && GetCurrentContext() == nullptr) return true;
  const Device target_device = device ? Device(*device) : Device::Current();
  const std::optional<Quota> quota = ReadQuota(target_device);
  if (!quota || bytes <= quota->available_bytes) return true;
  try {
    Pool::Default(target_device).MakeRoom(bytes);
    return true;
  } catch (const OutOfMemory& error) {
    PrintOutOfMemoryOnce(error);
    return false;
  }
}

CUresult ReclaimAndRetry(Call& call, std::size_t bytes, std::optional<CUdevice> device) {
  const Device target_device = device ? Device(*device) : Device::Current();
  // Without a pool there is nothing to release, and creating one could create a context.
  Pool* pool = Pool::FindDefault(target_device);
  if (DeviceRecord* current = FindCurrentDevice();
      current != nullptr && current->pool.device() == target_device)
    pool = &current->pool;
  if (pool == nullptr || GetDeviceRecord(target_device.ordinal()).is_invalidated)
    return *call.result;
  try {
    if (bytes > 0) pool->MakeRoom(bytes);
    Libraries::Default(target_device).Guard({call.name}, [&] { return call.Forward(); });
  } catch (const Error& error) {
    PrintOutOfMemoryOnce(error);
  }
  return *call.result;
}

CUresult CreatePhysicalAllocation(Call& call, CUmemGenericAllocationHandle* /*handle*/,
                                  std::size_t bytes, const CUmemAllocationProp* properties,
                                  unsigned long long /*flags*/) {
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return call.Forward();
  }
  const CUresult result = ForwardAllocationWithRetry(call, bytes, properties->location.id);
  if (result == CUDA_SUCCESS)
    CountAllocation(FindCaller(call.return_address), AllocationKind::kVirtualMemory, bytes);
  return result;
}

CUresult AllocateManaged(Call& call, CUdeviceptr* /*pointer*/, std::size_t bytes,
                         unsigned /*flags*/) {
  const CUresult result = ForwardWithRetry(call);
  if (result == CUDA_SUCCESS)
    CountAllocation(FindCaller(call.return_address), AllocationKind::kManaged, bytes);
  return result;
}

}  // namespace millpond::preload
