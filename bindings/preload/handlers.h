// Handlers for the interposed driver calls. If a handler throws, the call is forwarded to the
// driver unless it already was, and the driver's result is returned.
#pragma once

#include <cuda.h>

#include <bit>
#include <optional>

#include "absl/functional/function_ref.h"
#include "millpond/stream.h"

namespace millpond::preload {

// One interposed call.
struct Call {
  // Calls the driver's function, and stores its result.
  CUresult Forward() { return *(result = driver_function()); }
  Stream ResolveStream(CUstream handle) const { return {handle, null_is_per_thread}; }

  const char* name;
  bool null_is_per_thread;
  const void* return_address;
  absl::FunctionRef<CUresult()> driver_function;
  std::optional<CUresult> result = std::nullopt;
};

// synchronous.cc
CUresult AllocateSynchronous(Call& call, CUdeviceptr* pointer, std::size_t bytes);
CUresult AllocatePitched(Call& call, CUdeviceptr* pointer, std::size_t* pitch, std::size_t width,
                         std::size_t height, unsigned element_bytes);
CUresult FreeSynchronous(Call& call, CUdeviceptr pointer);
CUresult GetMemoryInfo(Call& call, std::size_t* free, std::size_t* total);
CUresult ResetDevice(Call& call, CUdevice device);

// pointer_queries.cc
CUresult GetAddressRange(Call& call, CUdeviceptr* base, std::size_t* size, CUdeviceptr pointer);
CUresult GetPointerAttribute(Call& call, void* value, CUpointer_attribute attribute,
                             CUdeviceptr pointer);
CUresult GetPointerAttributes(Call& call, unsigned count, CUpointer_attribute* attributes,
                              void** values, CUdeviceptr pointer);
CUresult SetPointerAttribute(Call& call, const void* value, CUpointer_attribute attribute,
                             CUdeviceptr pointer);
CUresult RetainAllocationHandle(Call& call, CUmemGenericAllocationHandle* handle, void* pointer);

// stream_ordered.cc
CUresult AllocateAsync(Call& call, CUdeviceptr* pointer, std::size_t bytes, CUstream stream);
CUresult AllocateFromPool(Call& call, CUdeviceptr* pointer, std::size_t bytes, CUmemoryPool pool,
                          CUstream stream);
CUresult FreeAsync(Call& call, CUdeviceptr pointer, CUstream stream);

// streams.cc
CUresult DestroyStream(Call& call, CUstream stream);
CUresult BeginCapture(Call& call, CUstream stream);
CUresult BeginCapture(Call& call, CUstream stream, auto... /*rest*/) {
  return BeginCapture(call, stream);
}
CUresult EndCapture(Call& call, CUstream stream, CUgraph* graph);

// driver_pools.cc
CUresult CreatePool(Call& call, CUmemoryPool* pool, const CUmemPoolProps* properties);
CUresult DestroyPool(Call& call, CUmemoryPool pool);
CUresult SetPool(Call& call, CUdevice device, CUmemoryPool pool);
CUresult SetPoolForLocation(Call& call, CUmemLocation* location, CUmemAllocationType type,
                            CUmemoryPool pool);
CUresult SetPoolAccess(Call& call, CUmemoryPool pool, const CUmemAccessDesc* access,
                       std::size_t count);
CUresult TrimPool(Call& call, CUmemoryPool pool, std::size_t keep_bytes);
CUresult GetPoolAttribute(Call& call, CUmemoryPool pool, CUmemPool_attribute attribute,
                          void* value);

// sharing.cc
CUresult ExportBlock(Call& call, CUipcMemHandle* handle, CUdeviceptr pointer);
CUresult ImportBlock(Call& call, CUdeviceptr* pointer, CUipcMemHandle handle, unsigned flags);
CUresult CloseImport(Call& call, CUdeviceptr pointer);
CUresult EnablePeerAccess(Call& call, CUcontext owner, unsigned flags);
CUresult CopyAcrossDevices(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, Stream stream);
CUresult Copy(Call& call, auto to, auto from, std::size_t bytes, CUstream stream = nullptr) {
  if (call.Forward() != CUDA_ERROR_INVALID_VALUE) return *call.result;
  return CopyAcrossDevices(std::bit_cast<CUdeviceptr>(to), std::bit_cast<CUdeviceptr>(from), bytes,
                           call.ResolveStream(stream));
}

// oom_retry.cc
// Handles CUDA_ERROR_OUT_OF_MEMORY from `call`. `bytes` is the requested size, or 0 if unknown.
CUresult ReclaimAndRetry(Call& call, std::size_t bytes, std::optional<CUdevice> device = {});
// Reclaims memory until `bytes` more are within the process's quota. False if that fails.
bool ReclaimWithinQuota(std::size_t bytes, std::optional<CUdevice> device);
inline CUresult ForwardAllocationWithRetry(Call& call, std::size_t bytes,
                                           std::optional<CUdevice> device = {}) {
  if (bytes > 0 && !ReclaimWithinQuota(bytes, device)) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = call.Forward();
  return result == CUDA_ERROR_OUT_OF_MEMORY ? ReclaimAndRetry(call, bytes, device) : result;
}
CUresult ForwardWithRetry(Call& call, auto... /*arguments*/) {
  return ForwardAllocationWithRetry(call, 0);
}
CUresult CreatePhysicalAllocation(Call& call, CUmemGenericAllocationHandle* handle,
                                  std::size_t bytes, const CUmemAllocationProp* properties,
                                  unsigned long long flags);
CUresult AllocateManaged(Call& call, CUdeviceptr* pointer, std::size_t bytes, unsigned flags);

}  // namespace millpond::preload
