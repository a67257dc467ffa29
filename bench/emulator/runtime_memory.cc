// The emulated runtime's memory management functions.
#include <bit>

#include "bench/emulator/runtime.h"

namespace millpond::emulator {
extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  MILLPOND_FORWARD(cuMemGetInfo(free, total));
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  *devPtr = nullptr;
  MILLPOND_FORWARD(size == 0 ? CUDA_SUCCESS : cuMemAlloc(AsDeviceAddressOutput(devPtr), size));
}

cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned int flags) {
  MILLPOND_FORWARD(cuMemAllocManaged(AsDeviceAddressOutput(devPtr), size, flags));
}

// Programs call cudaFree(nullptr) to initialize the runtime.
cudaError_t cudaFree(void* devPtr) {
  CUdevice device = 0;
  MILLPOND_FORWARD(devPtr == nullptr ? cuCtxGetDevice(&device) : cuMemFree(AddressOf(devPtr)));
}

cudaError_t cudaMallocPitch(void** devPtr, size_t* pitch, size_t width, size_t height) {
  MILLPOND_FORWARD(cuMemAllocPitch(AsDeviceAddressOutput(devPtr), pitch, width, height, 16));
}

cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  MILLPOND_FORWARD(cuMemAllocAsync(AsDeviceAddressOutput(devPtr), size, hStream));
}
cudaError_t cudaMallocFromPoolAsync(void** ptr, size_t size, cudaMemPool_t memPool,
                                    cudaStream_t stream) {
  MILLPOND_FORWARD(cuMemAllocFromPoolAsync(AsDeviceAddressOutput(ptr), size, memPool, stream));
}
cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  MILLPOND_FORWARD(cuMemFreeAsync(AddressOf(devPtr), hStream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* memPool, int device) {
  return ToRuntimeError(cuDeviceGetDefaultMemPool(memPool, device));
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* memPool, const cudaMemPoolProps* poolProps) {
  return ToRuntimeError(
      cuMemPoolCreate(memPool, reinterpret_cast<const CUmemPoolProps*>(poolProps)));
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t memPool) {
  return ToRuntimeError(cuMemPoolDestroy(memPool));
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return ToRuntimeError(
      cuMemPoolSetAttribute(memPool, static_cast<CUmemPool_attribute>(attr), value));
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return ToRuntimeError(
      cuMemPoolGetAttribute(memPool, static_cast<CUmemPool_attribute>(attr), value));
}
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t memPool, const cudaMemAccessDesc* descList,
                                 size_t count) {
  return ToRuntimeError(
      cuMemPoolSetAccess(memPool, reinterpret_cast<const CUmemAccessDesc*>(descList), count));
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
  return ToRuntimeError(cuMemPoolTrimTo(memPool, minBytesToKeep));
}

cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned int /*flags*/) {
  MILLPOND_FORWARD(
      cuPointerGetAttribute(pDevice, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, AddressOf(pHost)));
}
cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int flags) {
  *pHost = nullptr;
  MILLPOND_FORWARD(size == 0 ? CUDA_SUCCESS : cuMemHostAlloc(pHost, size, flags));
}
cudaError_t cudaMallocHost(void** ptr, size_t size) { return cudaHostAlloc(ptr, size, 0); }
cudaError_t cudaFreeHost(void* ptr) {
  MILLPOND_FORWARD(ptr == nullptr ? CUDA_SUCCESS : cuMemFreeHost(ptr));
}
cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned int flags) {
  MILLPOND_FORWARD(cuMemHostRegister(ptr, size, flags));
}
cudaError_t cudaHostUnregister(void* ptr) { MILLPOND_FORWARD(cuMemHostUnregister(ptr)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, AddressOf(ptr));
  cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, AddressOf(ptr));
  cuPointerGetAttribute(static_cast<void*>(&attributes->devicePointer),
                        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, AddressOf(ptr));
  if (attributes->type != cudaMemoryTypeDevice) attributes->hostPointer = const_cast<void*>(ptr);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  MILLPOND_FORWARD(cuMemcpyAsync(AddressOf(dst), AddressOf(src), count, stream));
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  MILLPOND_FORWARD(cuMemcpy(AddressOf(dst), AddressOf(src), count));
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int /*dstDevice*/, const void* src, int /*srcDevice*/,
                                size_t count, cudaStream_t stream) {
  MILLPOND_FORWARD(
      cuMemcpyPeerAsync(AddressOf(dst), nullptr, AddressOf(src), nullptr, count, stream));
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind /*kind*/,
                              cudaStream_t stream) {
  const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .srcDevice = AddressOf(src),
                           .srcPitch = spitch,
                           .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .dstDevice = AddressOf(dst),
                           .dstPitch = dpitch,
                           .WidthInBytes = width,
                           .Height = height};
  MILLPOND_FORWARD(cuMemcpy2DAsync(&copy, stream));
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  MILLPOND_FORWARD(cuMemsetD8Async(AddressOf(devPtr), value, count, stream));
}
cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* devPtr) {
  MILLPOND_FORWARD(cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), AddressOf(devPtr)));
}
cudaError_t cudaIpcOpenMemHandle(void** devPtr, cudaIpcMemHandle_t handle, unsigned int flags) {
  MILLPOND_FORWARD(cuIpcOpenMemHandle(AsDeviceAddressOutput(devPtr),
                                      std::bit_cast<CUipcMemHandle>(handle), flags));
}
cudaError_t cudaIpcCloseMemHandle(void* devPtr) {
  MILLPOND_FORWARD(cuIpcCloseMemHandle(AddressOf(devPtr)));
}

}  // extern "C"
}  // namespace millpond::emulator
