// Helpers of the emulated libcudart. The real runtime cannot initialize on the emulated driver.
// Error codes have the same values in both APIs.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace millpond::emulator {

inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t ToRuntimeError(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// Runs `call`. If the thread has no current context, selects device 0 and retries.
template <typename Call>
cudaError_t CallWithContext(const Call& call) {
  CUresult result = call();
  CUdevice current = 0;
  if (result == CUDA_ERROR_INVALID_CONTEXT && cuCtxGetDevice(&current) != CUDA_SUCCESS &&
      cudaSetDevice(0) == cudaSuccess) {
    result = call();
  }
  return ToRuntimeError(result);
}

inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline CUdeviceptr* AsDeviceAddressOutput(void** pointer) {
  return reinterpret_cast<CUdeviceptr*>(pointer);
}

}  // namespace millpond::emulator

// The body of a runtime function that forwards to a driver function.
#define MILLPOND_FORWARD(...) \
  return ::millpond::emulator::CallWithContext([&] { return __VA_ARGS__; })
