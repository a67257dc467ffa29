#pragma once

#include "bench/emulator/emulator.h"

namespace millpond::emulator {

// The real libraries call the runtime, which makes device 0's primary context current if the thread
// has no context.
inline void EnsureCurrentContext() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr && cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS)
    cuCtxSetCurrent(context);
}

// Device memory owned by an emulated library. With Config::runs_a_program it comes from cuMemAlloc,
// so that an interposer sees the call. Otherwise it is excluded from the allocator's counters.
class LibraryMemory {
 public:
  CUresult Allocate(std::size_t bytes) {
    EnsureCurrentContext();
    if (bytes > 0 && MillpondEmulator()->IsProgramMode()) return cuMemAlloc(&address_, bytes);
    return MillpondEmulator()->AllocateLibraryMemory(bytes_ = bytes);
  }
  void Free() const {
    EnsureCurrentContext();
    if (address_ != 0) {
      cuMemFree(address_);
    } else {
      MillpondEmulator()->FreeLibraryMemory(bytes_);
    }
  }

 private:
  std::size_t bytes_ = 0;
  CUdeviceptr address_ = 0;
};

// Returns the function handle whose first cuFuncLoad allocates device memory.
inline CUfunction GetConvolutionFunction() {
  return reinterpret_cast<CUfunction>(MillpondEmulator());
}

}  // namespace millpond::emulator

extern "C" CUresult cuFuncLoad(CUfunction function);  // NOLINT: CUDA 12.4 added it.
