// The emulated driver's initialization, device and context functions.
#include <dlfcn.h>

#include <array>
#include <bit>
#include <climits>
#include <cstdio>
#include <string>
#include <utility>

#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

constexpr int kDriverVersion = 13000;
// Device attributes that CUDA 12's header lacks.
constexpr int kHostNumaVirtualMemorySupported = 141;
constexpr int kHostVirtualMemorySupported = 145;
constexpr int kFabricHandlesSupported = 128;
thread_local std::vector<CUcontext> pushed_contexts;

// Returns an A100's value for the attributes that programs depend on, and 0 for the others.
int GetDeviceLimit(CUdevice_attribute attribute) {
  static const std::map<CUdevice_attribute, int> limits = {
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT_MAX},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 166912},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 167936},
      {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 65536},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_PITCH, INT_MAX},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 108},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'410'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1'593'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 40 << 20},
      {CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 512},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
      {CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1},
  };
  const auto found = limits.find(attribute);
  return found != limits.end() ? found->second : 0;
}

const char* GetErrorName(CUresult error) {
  switch (error) {
#define MILLPOND_NAME(name) \
  case name:                \
    return #name;
    MILLPOND_NAME(CUDA_SUCCESS)
    MILLPOND_NAME(CUDA_ERROR_INVALID_VALUE)
    MILLPOND_NAME(CUDA_ERROR_OUT_OF_MEMORY)
    MILLPOND_NAME(CUDA_ERROR_DEINITIALIZED)
    MILLPOND_NAME(CUDA_ERROR_INVALID_DEVICE)
    MILLPOND_NAME(CUDA_ERROR_INVALID_CONTEXT)
    MILLPOND_NAME(CUDA_ERROR_INVALID_HANDLE)
    MILLPOND_NAME(CUDA_ERROR_ILLEGAL_STATE)
    MILLPOND_NAME(CUDA_ERROR_NOT_READY)
    MILLPOND_NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    MILLPOND_NAME(CUDA_ERROR_LAUNCH_TIMEOUT)
    MILLPOND_NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED)
    MILLPOND_NAME(CUDA_ERROR_ASSERT)
    MILLPOND_NAME(CUDA_ERROR_LAUNCH_FAILED)
    MILLPOND_NAME(CUDA_ERROR_NOT_SUPPORTED)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
    MILLPOND_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    MILLPOND_NAME(CUDA_ERROR_CAPTURED_EVENT)
    MILLPOND_NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    MILLPOND_NAME(CUDA_ERROR_UNKNOWN)
#undef MILLPOND_NAME
    default:
      return nullptr;
  }
}

void* OpenDriverLibrary() {
  Dl_info library_info{};
  dladdr(&kDriverVersion, &library_info);
  return dlopen(library_info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
}

}  // namespace

extern "C" {

// Returns the newest implemented signature of `symbol`. Only cuStreamGetCtx has two.
CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  static void* const library = OpenDriverLibrary();
  if (cudaVersion > kDriverVersion) return CUDA_ERROR_INVALID_VALUE;
  if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    *pfn = dlsym(library, (std::string(symbol) + "_ptsz").c_str());
    return *pfn != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
  }
  const bool is_older_signature =
      std::string_view(symbol) == "cuStreamGetCtx" && cudaVersion < 12050;
  *pfn = is_older_signature ? nullptr : dlsym(library, (std::string(symbol) + "_v2").c_str());
  if (*pfn == nullptr) *pfn = dlsym(library, symbol);
  if (symbolStatus != nullptr) {
    *symbolStatus =
        *pfn != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

// Undocumented. NVRTC tolerates the failure; the real runtime does not.
CUresult cuGetExportTable(const void** /*ppExportTable*/, const CUuuid* /*pExportTableId*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuInit(unsigned int Flags) { return Flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = kDriverVersion;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  *pStr = GetErrorName(error);
  return *pStr != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  if (error != CUDA_ERROR_OUT_OF_MEMORY) return cuGetErrorName(error, pStr);
  *pStr = "out of memory";
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  return RunDriverCall([&](CallScope& call) { *bytes = call->config.capacity; });
}

CUresult cuDeviceGetCount(int* count) {
  return RunDriverCall([&](CallScope& call) { *count = call->config.devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return RunDriverCall([&](CallScope& call) {
    call->memory.GetDevice(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice /*dev*/) {
  return RunDriverCall([&](CallScope& /*call*/) { std::snprintf(name, len, "Millpond emulator"); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return RunDriverCall([&](CallScope& call) {
    call->memory.GetDevice(dev);
    const std::array<std::uint64_t, 2> uuid_parts = {SharedDevice::GetMachineId(), dev + 1ULL};
    *uuid = std::bit_cast<CUuuid>(uuid_parts);
  });
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  return RunDriverCall(
      [&](CallScope& /*call*/) { std::snprintf(pciBusId, len, "0000:%02x:00.0", dev); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return RunDriverCall([&](CallScope& call) {
    call->memory.GetDevice(dev);
    const bool is_virtual =
        attrib == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
        attrib == kHostNumaVirtualMemorySupported || attrib == kHostVirtualMemorySupported ||
        attrib == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    *pi = is_virtual ? call->config.virtual_memory != VirtualMemory::kUnsupported
                     : GetDeviceLimit(attrib);
    if (attrib == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
      *pi = call->config.runs_a_program ? 1 : 0;
    if (attrib == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED ||
        attrib == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
      *pi = call->config.gpu_direct_rdma != GpuDirectRdma::kUnsupported ? 1 : 0;
    if (attrib == kFabricHandlesSupported)
      *pi = call->config.fabric_handles != FabricHandles::kUnsupported ? 1 : 0;
    if (attrib == kHostNumaVirtualMemorySupported || attrib == kHostVirtualMemorySupported)
      *pi = *pi != 0 && call->config.supports_host_pages;
    if (attrib == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) *pi = dev;
    // On Hopper, PyTorch dispatches attention to cuDNN, which the emulator does not model.
    if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
      *pi = call->config.runs_a_program ? 8 : 9;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return RunDriverCall([&](CallScope& call) {
    int& reference_count = call->memory.GetDevice(dev).context_reference_count;
    Require(reference_count > 0 || call->memory.GetFreeBytes(dev) >= call->config.context_bytes,
            CUDA_ERROR_OUT_OF_MEMORY);
    ++reference_count;
    *pctx = GetContextHandle(dev);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return RunDriverCall([&](CallScope& call) {
    int& reference_count = call->memory.GetDevice(dev).context_reference_count;
    Require(reference_count > 0, CUDA_ERROR_INVALID_CONTEXT);
    --reference_count;
  });
}

// cuMemCreate allocations belong to no context, so they survive the reset.
CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  return RunDriverCall([&](CallScope& call) {
    call->memory.GetDevice(dev).sticky_error = CUDA_SUCCESS;
    call.SynchronizeDevice(dev, "cuDevicePrimaryCtxReset");
    call->memory.RemoveAllocations(dev);
    call->streams.DestroyDeviceObjects(dev);
  });
}

#undef cuDevicePrimaryCtxReset
CUresult cuDevicePrimaryCtxReset(CUdevice dev) { return cuDevicePrimaryCtxReset_v2(dev); }

CUresult cuDevicePrimaryCtxSetFlags(CUdevice dev, unsigned int /*flags*/) {
  return cuDeviceGet(&dev, dev);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int* flags, int* active) {
  *flags = 0;
  return RunDriverCall([&](CallScope& call) {
    *active = call->memory.GetDevice(dev).context_reference_count > 0 ? 1 : 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = GetContextHandle(this_thread.device, this_thread.green_context);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  this_thread.device = GetContextDevice(ctx);
  this_thread.green_context = GetGreenContextNumber(ctx);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  *ctxId = ctx != nullptr ? GetContextDevice(ctx) : this_thread.device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  cuCtxGetCurrent(&pushed_contexts.emplace_back());
  return cuCtxSetCurrent(ctx);
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (this_thread.device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (pctx != nullptr) cuCtxGetCurrent(pctx);
  cuCtxSetCurrent(pushed_contexts.empty() ? nullptr : pushed_contexts.back());
  if (!pushed_contexts.empty()) pushed_contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned int* flags) {
  return RunDriverCall(
      [&](CallScope& call) { *flags = call->memory.GetDevice(call.device()).context_flags; });
}

CUresult cuCtxSetFlags(unsigned int flags) {
  return RunDriverCall(
      [&](CallScope& call) { call->memory.GetDevice(call.device()).context_flags = flags; });
}

CUresult cuCtxGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  if (leastPriority != nullptr) *leastPriority = 0;
  if (greatestPriority != nullptr) *greatestPriority = -5;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (this_thread.device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  *device = this_thread.device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  return RunDriverCall([](CallScope& call) {
    call.IncrementCounter(&Counts::host_syncs);
    if (this_thread.green_context == 0)
      return call.SynchronizeDevice(call.device(), "cuCtxSynchronize");
    call.WaitForSyncPoints(call->streams.GetGreenContextSyncPoints(this_thread.green_context));
  });
}

}  // extern "C"
}  // namespace millpond::emulator
