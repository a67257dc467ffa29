// The emulated driver's stream-ordered allocator. It implements the API without caching, so it does
// not model NVIDIA's performance and is available only with Config::runs_a_program.
#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

// These attributes are of type int, and the others of type cuuint64_t.
bool IsReuseFlag(CUmemPool_attribute attribute) {
  return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
}

// Adds an allocation to the pool's usage attributes until the result is destroyed.
std::shared_ptr<void> ChargePool(const std::shared_ptr<MemoryPool>& pool, std::size_t used_bytes,
                                 std::size_t reserved_bytes) {
  const auto add = [&](CUmemPool_attribute current, CUmemPool_attribute high, std::size_t bytes) {
    pool->attributes[current] += bytes;
    pool->attributes[high] = std::max(pool->attributes[high], pool->attributes[current]);
  };
  add(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH, used_bytes);
  add(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, reserved_bytes);
  return {nullptr, [pool, used_bytes, reserved_bytes](void* /*null*/) {
            pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] -= used_bytes;
            pool->attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT] -= reserved_bytes;
          }};
}

MemoryPool& GetPool(CallScope& call, CUmemoryPool handle) {
  const auto found = call->pools.find(handle);
  Require(found != call->pools.end());
  return *found->second;
}

CUmemoryPool AddPool(CallScope& call, int device) {
  Require(call->config.runs_a_program, CUDA_ERROR_NOT_SUPPORTED);
  call->memory.GetDevice(device);
  auto pool = std::make_shared<MemoryPool>(MemoryPool{.device = device});
  for (int attribute = CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES;
       attribute <= CU_MEMPOOL_ATTR_USED_MEM_HIGH; ++attribute) {
    const auto key = static_cast<CUmemPool_attribute>(attribute);
    pool->attributes[key] = IsReuseFlag(key) ? 1 : 0;
  }
  auto* handle = reinterpret_cast<CUmemoryPool>(pool.get());
  call->pools[handle] = std::move(pool);
  return handle;
}

CUmemoryPool GetDefaultPool(CallScope& call, int device) {
  CUmemoryPool& pool = call->memory.GetDevice(device).default_pool;
  return pool = pool != nullptr ? pool : AddPool(call, device);
}

CUmemoryPool GetCurrentPool(CallScope& call, int device) {
  CUmemoryPool pool = call->memory.GetDevice(device).current_pool;
  return pool != nullptr ? pool : GetDefaultPool(call, device);
}

CUdeviceptr AllocateFromPool(CallScope& call, std::size_t bytes, CUmemoryPool pool,
                             CUstream stream) {
  call.stream(stream);
  call.IncrementCounter(&Counts::memory_calls);
  if (bytes == 0) return 0;
  const Address address = call->memory.Allocate(GetPool(call, pool).device, bytes);
  PhysicalAllocation& physical = *call->memory.FindAllocation(address).physical;
  physical.pool_charge = ChargePool(call->pools.at(pool), bytes, physical.size);
  return address;
}

}  // namespace

extern "C" {

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool_out, CUdevice dev) {
  return RunDriverCall([&](CallScope& call) { *pool_out = GetDefaultPool(call, dev); });
}
CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice dev) {
  return RunDriverCall([&](CallScope& call) { *pool = GetCurrentPool(call, dev); });
}
CUresult cuDeviceSetMemPool(CUdevice dev, CUmemoryPool pool) {
  return RunDriverCall([&](CallScope& call) {
    Require(GetPool(call, pool).device == dev);
    call->memory.GetDevice(dev).current_pool = pool;
  });
}

// Only pools of device memory are modelled.
CUresult cuMemSetMemPool(CUmemLocation* location, CUmemAllocationType type, CUmemoryPool pool) {
  if (location->type != CU_MEM_LOCATION_TYPE_DEVICE || type != CU_MEM_ALLOCATION_TYPE_PINNED)
    return CUDA_ERROR_NOT_SUPPORTED;
  return cuDeviceSetMemPool(location->id, pool);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* poolProps) {
  return RunDriverCall([&](CallScope& call) { *pool = AddPool(call, poolProps->location.id); });
}
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return RunDriverCall([&](CallScope& call) {
    EmulatedDevice& device_state = call->memory.GetDevice(GetPool(call, pool).device);
    Require(pool != device_state.default_pool);
    if (device_state.current_pool == pool) device_state.current_pool = nullptr;
    call->pools.erase(pool);
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void* value) {
  return RunDriverCall([&](CallScope& call) {
    auto& attributes = GetPool(call, pool).attributes;
    Require(attributes.contains(attr));
    const cuuint64_t requested =
        IsReuseFlag(attr) ? *static_cast<int*>(value) : *static_cast<cuuint64_t*>(value);
    if (attr <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      attributes[attr] = requested;
      return;
    }
    // Of the usage attributes only a high watermark can be set, to 0, which resets it.
    const bool is_used_high = attr == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    Require(requested == 0 && (is_used_high || attr == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH));
    attributes[attr] = attributes[is_used_high ? CU_MEMPOOL_ATTR_USED_MEM_CURRENT
                                               : CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT];
  });
}
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void* value) {
  return RunDriverCall([&](CallScope& call) {
    const auto& attributes = GetPool(call, pool).attributes;
    Require(attributes.contains(attr));
    if (IsReuseFlag(attr)) {
      *static_cast<int*>(value) = static_cast<int>(attributes.at(attr));
    } else {
      *static_cast<cuuint64_t*>(value) = attributes.at(attr);
    }
  });
}
CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* /*map*/, size_t /*count*/) {
  return RunDriverCall([&](CallScope& call) { GetPool(call, pool); });
}
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t /*minBytesToKeep*/) {
  return RunDriverCall([&](CallScope& call) { GetPool(call, pool); });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* dptr, size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream) {
  return RunDriverCall(
      [&](CallScope& call) { *dptr = AllocateFromPool(call, bytesize, pool, hStream); });
}
CUresult cuMemAllocAsync(CUdeviceptr* dptr, size_t bytesize, CUstream hStream) {
  return RunDriverCall([&](CallScope& call) {
    *dptr = AllocateFromPool(call, bytesize, GetCurrentPool(call, call.stream(hStream).device),
                             hStream);
  });
}

// A captured free keeps the allocation, because each launch of the graph uses it.
CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  return RunDriverCall([&](CallScope& call) {
    Stream& stream = call.stream(hStream);
    if (dptr == 0) return;
    call->memory.FindAllocation(dptr);
    if (stream.IsCapturing()) return;
    call.IncrementCounter(&Counts::memory_calls);
    const SyncPoint sync_point = call->streams.GetSyncPoint(stream);
    call.WaitForSyncPoints({&sync_point, 1});
    Mapping& mapping = call->memory.FindAllocation(dptr);
    call->race_detector.CheckUnmap(mapping);
    call->memory.Remove(mapping);
  });
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* dptr, size_t bytesize, CUstream hStream) {
  return cuMemAllocAsync(dptr, bytesize, hStream != nullptr ? hStream : CU_STREAM_PER_THREAD);
}
CUresult cuMemFreeAsync_ptsz(CUdeviceptr dptr, CUstream hStream) {
  return cuMemFreeAsync(dptr, hStream != nullptr ? hStream : CU_STREAM_PER_THREAD);
}

}  // extern "C"
}  // namespace millpond::emulator
