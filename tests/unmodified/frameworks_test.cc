// Reproduces each framework's allocation calls, with its pool disabled by `millpond run`.
#include <cstdlib>
#include <string>

#include "tests/unmodified/cuda_helpers.h"

namespace {

// Allocation sizes grow with each step, and their sum far exceeds the device's memory.
template <typename Allocate, typename Free>
void SimulateTraining(cudaStream_t stream, const Allocate& allocate, const Free& free) {
  for (std::size_t step = 1; step <= 20; ++step) {
    std::vector<void*> arrays;
    for (std::size_t layer = 1; layer <= 10; ++layer) {
      arrays.push_back(allocate(step * layer * kMiB));
      ASSERT_SUCCESS(cudaMemsetAsync(arrays.back(), 0, step * layer * kMiB, stream));
    }
    for (void* array : arrays) ASSERT_SUCCESS(free(array));
  }
  ASSERT_SUCCESS(cudaGetLastError());
}

std::string GetEnvironmentVariable(const char* name) {
  return std::getenv(name) != nullptr ? std::getenv(name) : "";
}

TEST(FrameworkTest, CaffeAndDarknet) { SimulateTraining(nullptr, Malloc, cudaFree); }

TEST(FrameworkTest, Mxnet) {
  ASSERT_EQ(GetEnvironmentVariable("MXNET_GPU_MEM_POOL_TYPE"), "Unpooled");
  const auto with_device_guard = [](auto call) {
    return [call](auto argument) {
      int previous_device = 0;
      cudaGetDevice(&previous_device);
      cudaSetDevice(0);
      const auto result = call(argument);
      cudaSetDevice(previous_device);
      return result;
    };
  };
  SimulateTraining(CreateStream(), with_device_guard(Malloc), with_device_guard(cudaFree));
}

TEST(FrameworkTest, TensorFlowAndJax) {
  ASSERT_EQ(GetEnvironmentVariable("TF_GPU_ALLOCATOR"), "cuda_malloc_async");
  ASSERT_EQ(GetEnvironmentVariable("XLA_PYTHON_CLIENT_ALLOCATOR"), "cuda_async");
  cudaStream_t stream = CreateStream();
  int has_pools = 0;
  ASSERT_SUCCESS(cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0));
  ASSERT_NE(has_pools, 0);
  CUmemoryPool pool = nullptr;
  ASSERT_SUCCESS(cuDeviceGetDefaultMemPool(&pool, 0));
  cuuint64_t bytes = GetFreeBytes();
  ASSERT_SUCCESS(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes));
  const auto allocate = [&](std::size_t size) {
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAllocFromPoolAsync(&address, size, pool, stream), CUDA_SUCCESS);
    return reinterpret_cast<void*>(address);
  };
  SimulateTraining(stream, allocate,
                   [&](void* array) { return cuMemFreeAsync(ToAddress(array), stream); });
  ASSERT_SUCCESS(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &bytes));
  EXPECT_EQ(bytes, 1100 * kMiB);

  int count = 0;
  ASSERT_SUCCESS(cudaGetDeviceCount(&count));
  if (count < 2) return;
  const CUmemAccessDesc peer{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  ASSERT_SUCCESS(cuMemPoolSetAccess(pool, &peer, 1));
  void* shared = allocate(kMiB);
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  ASSERT_SUCCESS(cudaSetDevice(1));
  ASSERT_SUCCESS(cudaMemset(shared, 0, kMiB));
  ASSERT_SUCCESS(cudaFreeAsync(shared, nullptr));
  ASSERT_SUCCESS(cudaSetDevice(0));
  SimulateTraining(stream, allocate,
                   [&](void* array) { return cuMemFreeAsync(ToAddress(array), stream); });
}

}  // namespace
