// The emulated driver's peer access, IPC and pinned host memory functions.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "bench/emulator/machine.h"

namespace millpond::emulator {

extern "C" {

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  return RunDriverCall([&](CallScope& call) {
    call->memory.GetDevice(dev);
    call->memory.GetDevice(peerDev);
    *canAccessPeer = static_cast<int>(dev != peerDev && call->config.supports_peer_access);
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int /*Flags*/) {
  return RunDriverCall([&](CallScope& call) {
    Require(call->config.supports_peer_access, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    Require(
        call->memory.GetDevice(GetContextDevice(peerContext)).peers.insert(call.device()).second,
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  return RunDriverCall([&](CallScope& call) {
    const Mapping& mapping = call->memory.GetMapping(dptr);
    if (pbase != nullptr) *pbase = mapping.address;
    if (psize != nullptr) *psize = mapping.size;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  return RunDriverCall([&](CallScope& call) {
    const Mapping& mapping = call->memory.GetMapping(dptr);
    Require(mapping.is_allocation);
    *pHandle = {};
    std::snprintf(pHandle->reserved, sizeof pHandle->reserved, "/proc/%d/fd/%d", getpid(),
                  mapping.physical->contents.ExportFile());
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned int /*Flags*/) {
  return RunDriverCall([&](CallScope& call) {
    const std::string path(handle.reserved, strnlen(handle.reserved, sizeof handle.reserved));
    Require(path.starts_with("/proc/"));
    Require(!path.starts_with("/proc/" + std::to_string(getpid()) + "/"),
            CUDA_ERROR_INVALID_CONTEXT);
    const auto physical =
        call->memory.Import(call.device(), open(path.c_str(), O_RDWR | O_CLOEXEC));
    *pdptr = call->memory.MapAllocation(physical, physical->size);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  return RunDriverCall([&](CallScope& call) {
    Mapping& mapping = call->memory.FindAllocation(dptr);
    call->race_detector.CheckUnmap(mapping);
    call->memory.Remove(mapping);
  });
}

// Copies take effect immediately, so an imported event needs no dependencies.
CUresult cuIpcGetEventHandle(CUipcEventHandle* pHandle, CUevent event) {
  *pHandle = {};
  return RunDriverCall([&](CallScope& call) { call.event(event); });
}
CUresult cuIpcOpenEventHandle(CUevent* phEvent, CUipcEventHandle /*handle*/) {
  return cuEventCreate(phEvent, CU_EVENT_INTERPROCESS);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  return RunDriverCall([&](CallScope& call) {
    const Mapping& mapping = call->memory.GetMapping(reinterpret_cast<Address>(addr));
    Require(!mapping.is_allocation);
    *handle = call->memory.AddHandle(mapping.physical);
  });
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long /*flags*/) {
  return RunDriverCall([&](CallScope& call) {
    Require(handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
            (call->memory.GetAllocation(handle)->properties.requestedHandleTypes & handleType) !=
                0);
    *static_cast<int*>(shareableHandle) =
        fcntl(call->memory.GetAllocation(handle)->contents.ExportFile(), F_DUPFD_CLOEXEC, 0);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType shHandleType) {
  return RunDriverCall([&](CallScope& call) {
    Require(shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(osHandle));
    *handle =
        call->memory.AddHandle(call->memory.Import(call.device(), fcntl(file, F_DUPFD_CLOEXEC, 0)));
  });
}

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned int /*Flags*/) {
  return RunDriverCall([&](CallScope& call) {
    const auto address = reinterpret_cast<Address>(p);
    Require(!call->memory.IsPinned(address), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    call->memory.AddPinned(address, bytesize, call.device());
  });
}

CUresult cuMemHostUnregister(void* p) {
  return RunDriverCall([&](CallScope& call) {
    const auto address = reinterpret_cast<Address>(p);
    Require(call->memory.IsPinned(address), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    call->memory.Remove(call->memory.FindAllocation(address));
  });
}

// Returns anonymous host memory that is not page-locked and is committed on first access.
CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned int /*Flags*/) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::allocate);
    call.RequireAllowedDuringCapture("cuMemHostAlloc");
    call.device();
    void* pages = mmap(nullptr, bytesize, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    try {
      call->memory.AddPinned(reinterpret_cast<Address>(pages), bytesize, call.device());
    } catch (const DriverError&) {
      munmap(pages, bytesize);
      throw;
    }
    memory_call.AddHandle(*call->memory.FindAllocation(reinterpret_cast<Address>(pages)).physical);
    *pp = pages;
  });
}

CUresult cuMemAllocHost(void** pp, size_t bytesize) { return cuMemHostAlloc(pp, bytesize, 0); }

CUresult cuMemFreeHost(void* p) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::free);
    Mapping& mapping = call->memory.FindAllocation(reinterpret_cast<Address>(p));
    memory_call.AddHandle(*mapping.physical);
    call->race_detector.CheckUnmap(mapping);
    munmap(p, mapping.size);
    call->memory.Remove(mapping);
    call.SynchronizeDevice(call.device(), "cuMemFreeHost");
  });
}

}  // extern "C"
}  // namespace millpond::emulator
