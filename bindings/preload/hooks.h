// The interposed driver calls. The runtime and NVIDIA's libraries access the device only through
// the driver, so these hooks cover both statically and dynamically linked programs.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>

// The runtime still requests this version.
using PFN_cuDevicePrimaryCtxReset_v7000 = CUresult (*)(CUdevice);
#if CUDA_VERSION < 12030
using PFN_cuStreamBeginCaptureToGraph_v12030 = CUresult (*)(CUstream, CUgraph, const CUgraphNode*,
                                                            const void*, size_t,
                                                            CUstreamCaptureMode);
#endif
#if CUDA_VERSION < 12040
using PFN_cuFuncLoad_v12040 = CUresult (*)(CUfunction);
#endif
#if CUDA_VERSION < 13000
using PFN_cuMemSetMemPool_v13000 = CUresult (*)(CUmemLocation*, CUmemAllocationType, CUmemoryPool);
#endif

// X(name, symbol suffix, signature version, handler)
// clang-format off
#define MILLPOND_HOOKS(X) \
  X(GetProcAddress, , 11030, GetProcAddress) \
  X(GetProcAddress, _v2, 12000, GetProcAddress) \
  X(MemAlloc, _v2, 3020, AllocateSynchronous) \
  X(MemAllocPitch, _v2, 3020, AllocatePitched) \
  X(MemFree, _v2, 3020, FreeSynchronous) \
  X(MemGetInfo, _v2, 3020, GetMemoryInfo) \
  X(MemGetAddressRange, _v2, 3020, GetAddressRange) \
  X(PointerGetAttribute, , 4000, GetPointerAttribute) \
  X(PointerGetAttributes, , 7000, GetPointerAttributes) \
  X(PointerSetAttribute, , 6000, SetPointerAttribute) \
  X(MemRetainAllocationHandle, , 11000, RetainAllocationHandle) \
  X(DevicePrimaryCtxReset, , 7000, ResetDevice) \
  X(DevicePrimaryCtxReset, _v2, 11000, ResetDevice) \
  MILLPOND_HOOK_PAIR(X, MemAllocAsync, , _ptsz, 11020, AllocateAsync) \
  MILLPOND_HOOK_PAIR(X, MemAllocFromPoolAsync, , _ptsz, 11020, AllocateFromPool) \
  MILLPOND_HOOK_PAIR(X, MemFreeAsync, , _ptsz, 11020, FreeAsync) \
  X(StreamDestroy, _v2, 4000, DestroyStream) \
  MILLPOND_HOOK_PAIR(X, StreamBeginCapture, _v2, _v2_ptsz, 10010, BeginCapture) \
  MILLPOND_HOOK_PAIR(X, StreamBeginCaptureToGraph, , _ptsz, 12030, BeginCapture) \
  MILLPOND_HOOK_PAIR(X, StreamEndCapture, , _ptsz, 10000, EndCapture) \
  X(MemPoolCreate, , 11020, CreatePool) \
  X(MemPoolDestroy, , 11020, DestroyPool) \
  X(DeviceSetMemPool, , 11020, SetPool) \
  X(MemSetMemPool, , 13000, SetPoolForLocation) \
  X(MemPoolSetAccess, , 11020, SetPoolAccess) \
  X(MemPoolTrimTo, , 11020, TrimPool) \
  X(MemPoolGetAttribute, , 11020, GetPoolAttribute) \
  X(IpcGetMemHandle, , 4010, ExportBlock) \
  X(IpcOpenMemHandle, _v2, 11000, ImportBlock) \
  X(IpcCloseMemHandle, , 4010, CloseImport) \
  X(CtxEnablePeerAccess, , 4000, EnablePeerAccess) \
  MILLPOND_HOOK_PAIR(X, Memcpy, , _ptds, 4000, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyDtoD, _v2, _v2_ptds, 3020, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyDtoH, _v2, _v2_ptds, 3020, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyHtoD, _v2, _v2_ptds, 3020, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyAsync, , _ptsz, 4000, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyDtoDAsync, _v2, _v2_ptsz, 3020, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyDtoHAsync, _v2, _v2_ptsz, 3020, Copy) \
  MILLPOND_HOOK_PAIR(X, MemcpyHtoDAsync, _v2, _v2_ptsz, 3020, Copy) \
  X(MemCreate, , 10020, CreatePhysicalAllocation) \
  X(MemAllocManaged, , 6000, AllocateManaged) \
  X(ArrayCreate, _v2, 3020, ForwardWithRetry) \
  X(Array3DCreate, _v2, 3020, ForwardWithRetry) \
  X(CtxSetLimit, , 3010, ForwardWithRetry) \
  X(EventCreate, , 2000, ForwardWithRetry) \
  X(StreamCreate, , 2000, ForwardWithRetry) \
  X(StreamCreateWithPriority, , 5050, ForwardWithRetry) \
  X(ModuleLoad, , 2000, ForwardWithRetry) \
  X(ModuleLoadData, , 2000, ForwardWithRetry) \
  X(ModuleLoadDataEx, , 2010, ForwardWithRetry) \
  X(ModuleLoadFatBinary, , 2000, ForwardWithRetry) \
  X(ModuleGetFunction, , 2000, ForwardWithRetry) \
  X(ModuleGetGlobal, _v2, 3020, ForwardWithRetry) \
  X(LibraryLoadData, , 12000, ForwardWithRetry) \
  X(LibraryGetModule, , 12000, ForwardWithRetry) \
  X(LibraryGetKernel, , 12000, ForwardWithRetry) \
  X(KernelGetFunction, , 12000, ForwardWithRetry) \
  X(FuncLoad, , 12040, ForwardWithRetry) \
  X(GraphInstantiateWithFlags, , 11040, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, GraphInstantiateWithParams, , _ptsz, 12000, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, GraphUpload, , _ptsz, 11010, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, GraphLaunch, , _ptsz, 10000, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, LaunchKernel, , _ptsz, 4000, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, LaunchKernelEx, , _ptsz, 11060, ForwardWithRetry) \
  MILLPOND_HOOK_PAIR(X, LaunchCooperativeKernel, , _ptsz, 9000, ForwardWithRetry)
// clang-format on

// Hooks a call and its variant for per-thread default streams.
#define MILLPOND_HOOK_PAIR(X, name, suffix, per_thread_suffix, version, handler) \
  X(name, suffix, version, handler) X(name, per_thread_suffix, version, handler)

namespace millpond::preload {

#define MILLPOND_ENUMERATOR(name, suffix, version, handler) k##name##suffix,
enum Hook { MILLPOND_HOOKS(MILLPOND_ENUMERATOR) kHookCount };
#undef MILLPOND_ENUMERATOR

struct HookName {
  const char* symbol;
  const char* base;  // The name that cuGetProcAddress accepts.
  int version;
};

#define MILLPOND_NAME(name, suffix, version, handler) \
  HookName{"cu" #name #suffix, "cu" #name, version},
inline constexpr std::array<HookName, kHookCount> kHookNames = {MILLPOND_HOOKS(MILLPOND_NAME)};
#undef MILLPOND_NAME

}  // namespace millpond::preload

// Returns the interposer's function for `hook`, or null if the driver lacks that call.
extern "C" __attribute__((visibility("default"))) void* MillpondInterpose(int hook);
