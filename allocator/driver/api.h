// The CUDA driver's entry points, loaded on first use.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <string_view>

// The number is the CUDA version that selects the signature in cuGetProcAddress.
#define MILLPOND_DRIVER_CALLS(X)            \
  X(Init, 2000)                             \
  X(DriverGetVersion, 2020)                 \
  X(GetErrorName, 6000)                     \
  X(DeviceGet, 2000)                        \
  X(DeviceGetCount, 2000)                   \
  X(DeviceGetAttribute, 2000)               \
  X(DeviceGetPCIBusId, 4010)                \
  X(DeviceGetUuid, 11040)                   \
  X(DevicePrimaryCtxRetain, 7000)           \
  X(DevicePrimaryCtxRelease, 11000)         \
  X(DeviceCanAccessPeer, 4000)              \
  X(CtxEnablePeerAccess, 4000)              \
  X(CtxGetCurrent, 4000)                    \
  X(CtxSetCurrent, 4000)                    \
  X(CtxGetDevice, 2000)                     \
  X(CtxSynchronize, 2000)                   \
  X(MemGetInfo, 3020)                       \
  X(MemAlloc, 3020)                         \
  X(MemFree, 3020)                          \
  X(MemHostAlloc, 2020)                     \
  X(MemFreeHost, 2000)                      \
  X(MemHostRegister, 6050)                  \
  X(MemHostUnregister, 4000)                \
  X(MemcpyHtoDAsync, 3020)                  \
  X(MemcpyDtoHAsync, 3020)                  \
  X(MemGetAllocationGranularity, 10020)     \
  X(MemAddressReserve, 10020)               \
  X(MemAddressFree, 10020)                  \
  X(MemCreate, 10020)                       \
  X(MemRelease, 10020)                      \
  X(MemMap, 10020)                          \
  X(MemUnmap, 10020)                        \
  X(MemSetAccess, 10020)                    \
  X(MemExportToShareableHandle, 10020)      \
  X(MemImportFromShareableHandle, 10020)    \
  X(IpcGetMemHandle, 4010)                  \
  X(IpcOpenMemHandle, 11000)                \
  X(IpcCloseMemHandle, 4010)                \
  X(StreamCreate, 2000)                     \
  X(StreamDestroy, 4000)                    \
  X(StreamGetId, 12000)                     \
  X(StreamGetCtx, 9020)                     \
  X(StreamQuery, 2000)                      \
  X(StreamSynchronize, 2000)                \
  X(StreamWaitEvent, 3020)                  \
  X(StreamIsCapturing, 10000)               \
  X(StreamGetCaptureInfo, 11030)            \
  X(ThreadExchangeStreamCaptureMode, 10010) \
  X(EventCreate, 2000)                      \
  X(EventDestroy, 4000)                     \
  X(EventRecord, 2000)                      \
  X(EventQuery, 2000)                       \
  X(EventSynchronize, 2000)                 \
  X(EventElapsedTime, 2000)                 \
  X(UserObjectCreate, 11030)                \
  X(UserObjectRelease, 11030)               \
  X(GraphRetainUserObject, 11030)

#define MILLPOND_DECLARE_CALL(name, version) PFN_cu##name##_v##version name = nullptr;
#define MILLPOND_LOAD_CALL(name, version) \
  ::millpond::internal::LoadCall(api.name, "cu" #name, version);

namespace millpond::internal {

struct DriverApi {
  MILLPOND_DRIVER_CALLS(MILLPOND_DECLARE_CALL)
};

// Loads and initializes the driver on first use. Throws kNoDriver on failure, and retries at the
// next call.
const DriverApi& Cuda();

// Returns the driver function `name`. Throws kNoDriver if it is missing.
void* FindCall(const char* name, int version);

// Returns the latest CUDA version that the driver supports, as 1000 * major + 10 * minor.
int GetDriverVersion();

template <typename Function>
void LoadCall(Function& function, const char* name, int version) {
  function = reinterpret_cast<Function>(FindCall(name, version));
}

// Throws kDeviceFault for a sticky error, kProcessState after driver shutdown, and otherwise
// kDriver.
[[noreturn]] void ThrowDriverError(CUresult result, std::string_view call);

inline void Check(CUresult result, std::string_view call) {
  if (result != CUDA_SUCCESS) [[unlikely]] {
    ThrowDriverError(result, call);
  }
}

// Like Check, but returns false if `result` is `expected_error`, and true on success.
inline bool CheckUnless(CUresult expected_error, CUresult result, std::string_view call) {
  if (result == expected_error) return false;
  Check(result, call);
  return true;
}

}  // namespace millpond::internal
