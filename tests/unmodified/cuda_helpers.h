// Helpers for a CUDA program that does not link Millpond. Each test runs in its own process, under
// `millpond run`, on the emulator or a GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "bench/emulator/emulator.h"

#define ASSERT_SUCCESS(call) ASSERT_EQ(static_cast<int>(call), 0)

inline constexpr std::size_t kMiB = 1 << 20;
inline constexpr std::size_t kGiB = 1 << 30;

inline CUdeviceptr ToAddress(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline void* Malloc(std::size_t bytes) {
  void* pointer = nullptr;
  EXPECT_EQ(cudaMalloc(&pointer, bytes), cudaSuccess);
  return pointer;
}

inline void* MallocAsync(std::size_t bytes, cudaStream_t stream) {
  void* pointer = nullptr;
  EXPECT_EQ(cudaMallocAsync(&pointer, bytes, stream), cudaSuccess);
  return pointer;
}

inline cudaStream_t CreateStream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return stream;
}

inline int ReadByte(const void* pointer, std::size_t offset = 0) {
  unsigned char byte = 0;
  EXPECT_EQ(cudaMemcpy(&byte, static_cast<const char*>(pointer) + offset, 1, cudaMemcpyDefault),
            cudaSuccess);
  return byte;
}

inline std::size_t GetFreeBytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  return free;
}

// Returns null on a GPU.
inline millpond::emulator::Emulator* FindEmulator() {
  auto* entry_point =
      reinterpret_cast<decltype(&MillpondEmulator)>(dlsym(RTLD_DEFAULT, "MillpondEmulator"));
  return entry_point != nullptr ? entry_point() : nullptr;
}
inline bool IsEmulated() { return FindEmulator() != nullptr; }

// For a test that reads or fills the device's free memory.
#define REQUIRE_IDLE_DEVICE()                                                  \
  if (!IsEmulated() && std::getenv("MILLPOND_TEST_DEVICE_IS_IDLE") == nullptr) \
  GTEST_SKIP() << "Requires an otherwise idle device: set MILLPOND_TEST_DEVICE_IS_IDLE."
