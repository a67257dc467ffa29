// The emulated runtime's error, version and device functions.
#include <utility>

#include "bench/emulator/runtime.h"

namespace millpond::emulator {
namespace {

const char* GetErrorText(cudaError_t error, decltype(&cuGetErrorName) get_text) {
  const char* text = nullptr;
  get_text(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return GetErrorText(error, cuGetErrorName); }
const char* cudaGetErrorString(cudaError_t error) { return GetErrorText(error, cuGetErrorString); }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  return ToRuntimeError(cuDriverGetVersion(driverVersion));
}
cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  return cudaDriverGetVersion(runtimeVersion);
}

#if CUDA_VERSION >= 12000
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned int cudaVersion, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  return ToRuntimeError(
      cuGetProcAddress(symbol, funcPtr, static_cast<int>(cudaVersion), flags,
                       reinterpret_cast<CUdriverProcAddressQueryResult*>(driverStatus)));
}
#endif

cudaError_t cudaGetDeviceCount(int* count) { return ToRuntimeError(cuDeviceGetCount(count)); }

cudaError_t cudaGetDevice(int* device) {
  if (cuCtxGetDevice(device) != CUDA_SUCCESS) *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  return ToRuntimeError(result == CUDA_SUCCESS ? cuCtxSetCurrent(context) : result);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return ToRuntimeError(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attr), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  const auto read = [&](auto& field, cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, device);
    field = value;
  };
  for (int i = 0; i < 3; ++i) {
    read(prop->maxThreadsDim[i], static_cast<cudaDeviceAttr>(cudaDevAttrMaxBlockDimX + i));
    read(prop->maxGridSize[i], static_cast<cudaDeviceAttr>(cudaDevAttrMaxGridDimX + i));
  }
  read(prop->major, cudaDevAttrComputeCapabilityMajor);
  read(prop->warpSize, cudaDevAttrWarpSize);
  read(prop->multiProcessorCount, cudaDevAttrMultiProcessorCount);
  read(prop->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
  read(prop->maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
  read(prop->maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
  read(prop->regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
  read(prop->regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
  read(prop->sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
  read(prop->sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  read(prop->sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  read(prop->totalConstMem, cudaDevAttrTotalConstantMemory);
  read(prop->memPitch, cudaDevAttrMaxPitch);
  read(prop->textureAlignment, cudaDevAttrTextureAlignment);
  read(prop->l2CacheSize, cudaDevAttrL2CacheSize);
  read(prop->memoryBusWidth, cudaDevAttrGlobalMemoryBusWidth);
  read(prop->unifiedAddressing, cudaDevAttrUnifiedAddressing);
  read(prop->canMapHostMemory, cudaDevAttrCanMapHostMemory);
  read(prop->concurrentKernels, cudaDevAttrConcurrentKernels);
  read(prop->cooperativeLaunch, cudaDevAttrCooperativeLaunch);
  read(prop->pciBusID, cudaDevAttrPciBusId);
  cuDeviceGetUuid_v2(&prop->uuid, device);
  cuDeviceTotalMem(&prop->totalGlobalMem, device);
  cuDeviceGetName(prop->name, sizeof prop->name, device);
  return ToRuntimeError(cuDeviceGet(&device, device));
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return ToRuntimeError(cuDeviceGetPCIBusId(pciBusId, len, device));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return ToRuntimeError(cuCtxGetStreamPriorityRange(leastPriority, greatestPriority));
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return ToRuntimeError(cuDeviceCanAccessPeer(canAccessPeer, device, peerDevice));
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int flags) {
  CUcontext peer = nullptr;
  if (const CUresult result = cuDevicePrimaryCtxRetain(&peer, peerDevice))
    return ToRuntimeError(result);
  MILLPOND_FORWARD(cuCtxEnablePeerAccess(peer, flags));
}

cudaError_t cudaDeviceSynchronize() { return CallWithContext(cuCtxSynchronize); }

// Like NVIDIA's runtime, cudaDeviceReset calls the unversioned symbol.
#undef cuDevicePrimaryCtxReset
CUresult cuDevicePrimaryCtxReset(CUdevice dev);

cudaError_t cudaDeviceReset() {
  int device = 0;
  cudaGetDevice(&device);
  return ToRuntimeError(cuDevicePrimaryCtxReset(device));
}

// No-ops, as on a real device with no profiler attached.
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

}  // extern "C"
}  // namespace millpond::emulator
