#include "bindings/preload/devices.h"

#include <algorithm>
#include <array>
#include <memory>

#include "allocator/driver/context.h"

namespace millpond::preload {
namespace {

using internal::Check;
using internal::Cuda;

std::array<std::atomic<DeviceRecord*>, kMaxDeviceCount> device_records{};

bool IsPrimaryContextActive(CUdevice device) {
  static const auto get_state = reinterpret_cast<PFN_cuDevicePrimaryCtxGetState_v7000>(
      internal::FindCall("cuDevicePrimaryCtxGetState", 7000));
  unsigned flags = 0;
  int is_active = 0;
  Check(get_state(device, &flags, &is_active), "cuDevicePrimaryCtxGetState");
  return is_active != 0;
}

}  // namespace

DeviceRecord& GetDeviceRecord(CUdevice device) {
  std::atomic<DeviceRecord*>& slot = device_records.at(device);
  if (slot == nullptr) {
    Pool& pool = Pool::Default(Device(device));
    std::unique_ptr<DeviceRecord> created(
        new DeviceRecord{pool, internal::Context(device).handle()});
    if (DeviceRecord* expected = nullptr; slot.compare_exchange_strong(expected, created.get()))
      return *created.release();
  }
  return *slot;
}

DeviceRecord* FindDeviceByContext(CUcontext context) {
  if (context == nullptr) return nullptr;
  for (DeviceRecord* record : device_records) {
    if (record != nullptr && record->context == context)
      return record->is_invalidated ? nullptr : record;
  }
  const internal::ContextScope scope(context);
  CUdevice device = 0;
  Check(Cuda().CtxGetDevice(&device), "cuCtxGetDevice");
  return IsPrimaryContextActive(device) && internal::Context(device).handle() == context
             ? &GetDeviceRecord(device)
             : nullptr;
}

CUcontext GetCurrentContext() {
  CUcontext context = nullptr;
  Check(Cuda().CtxGetCurrent(&context), "cuCtxGetCurrent");
  return context;
}

DeviceRecord* FindCurrentDevice() { return FindDeviceByContext(GetCurrentContext()); }

std::vector<DeviceRecord*> ListDeviceRecords() {
  std::vector<DeviceRecord*> records;
  for (DeviceRecord* record : device_records) {
    if (record != nullptr && !record->is_invalidated) records.push_back(record);
  }
  return records;
}

std::vector<CUdevice> ListActiveDevices() {
  int count = 0;
  Check(Cuda().DeviceGetCount(&count), "cuDeviceGetCount");
  std::vector<CUdevice> devices;
  for (CUdevice device = 0; device < count; ++device) {
    if (IsPrimaryContextActive(device)) devices.push_back(device);
  }
  return devices;
}

void GrantPeerAccess(DeviceRecord& owner, CUdevice peer) {
  if (peer == owner.device() || (owner.peer_mask >> peer & 1) != 0) return;
  owner.pool.EnablePeerAccess(GetDeviceRecord(peer).pool.device());
  owner.peer_mask |= std::uint64_t{1} << peer;
}

DeviceRecord* FindOwningDevice(CUdeviceptr pointer) {
  // An adapter may have used a pool before any interposed call has.
  for (int ordinal = 0; ordinal < kMaxDeviceCount; ++ordinal) {
    const Pool* pool = Pool::FindDefault(Device(ordinal));
    if (pool != nullptr && pool->Find(ToPointer(pointer)) &&
        !GetDeviceRecord(ordinal).is_invalidated)
      return &GetDeviceRecord(ordinal);
  }
  return nullptr;
}

CUresult FreeUnknownPointer(Call& call, CUdeviceptr pointer) {
  for (const DeviceRecord* record : ListDeviceRecords()) {
    if (record->pool.statistics().backing != Backing::kSegments) continue;
    if (std::ranges::any_of(record->pool.snapshot().blocks, [&](const BlockInfo& block) {
          return pointer - block.address < block.size;
        })) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return call.Forward();
}

}  // namespace millpond::preload
