// Code shared by the emulated cuBLAS and cuBLASLt. A cuBLAS handle is valid for both.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "bench/emulator/library_memory.h"

namespace millpond::emulator::cublas {

inline constexpr int kSuccess = 0;
inline constexpr int kNotInitialized = 1;
inline constexpr int kAllocFailed = 3;
inline constexpr int kInvalidValue = 7;
inline constexpr int kExecutionFailed = 13;
inline constexpr int kNotSupported = 15;

struct Handle {
  LibraryMemory memory;
  CUstream stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  int pointer_mode = 0;
  int math_mode = 0;
};

// Returns kAllocFailed for every driver error, including a sticky error.
inline int CreateHandle(Handle** handle, std::size_t bytes) {
  LibraryMemory memory;
  if (MillpondEmulator()->ShouldFailLibraryCall() || memory.Allocate(bytes) != CUDA_SUCCESS)
    return kAllocFailed;
  *handle = new Handle{memory};
  return kSuccess;
}

inline int DestroyHandle(Handle* handle) {
  if (handle == nullptr) return kNotInitialized;
  handle->memory.Free();
  delete handle;
  return kSuccess;
}

inline Kernel MakeWorkspaceAccess(const void* workspace, std::size_t bytes) {
  return {reinterpret_cast<std::uintptr_t>(workspace), bytes, /*writes=*/true};
}

inline int LaunchKernels(CUstream stream, std::initializer_list<Kernel> kernels) {
  EnsureCurrentContext();
  for (const Kernel& kernel : kernels) {
    if (MillpondEmulator()->Launch(stream, kernel) != CUDA_SUCCESS) return kExecutionFailed;
  }
  return kSuccess;
}

}  // namespace millpond::emulator::cublas
