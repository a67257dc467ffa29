// The calls by which communication libraries identify and register a buffer, and green contexts.
#include <array>

#include "tests/support/green_context.h"
#include "tests/unmodified/cuda_helpers.h"

namespace {

template <typename Value>
Value ReadPointerAttribute(const void* pointer, CUpointer_attribute attribute) {
  Value value{};
  EXPECT_EQ(cuPointerGetAttribute(&value, attribute, ToAddress(pointer)), CUDA_SUCCESS);
  return value;
}

// NCCL and SGLang use cuIpcGetMemHandle only if cuMemRetainAllocationHandle fails.
TEST(RegistrationTest, MallocBlockIsNotIdentifiedAsVirtualMemory) {
  Malloc(3 * kMiB);
  auto* pointer = static_cast<char*>(Malloc(100 * kMiB));
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_NE(cuMemRetainAllocationHandle(&handle, pointer + kMiB), CUDA_SUCCESS);
  EXPECT_EQ(ReadPointerAttribute<int>(pointer, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), 1);
  EXPECT_EQ(ReadPointerAttribute<std::uint64_t>(pointer, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES),
            0);
}

TEST(RegistrationTest, SyncMemopsCanBeSetOnMallocBlock) {
  const unsigned is_enabled = 1;
  const CUdeviceptr address = ToAddress(Malloc(3 * kMiB));
  ASSERT_SUCCESS(cuPointerSetAttribute(&is_enabled, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
}

#if CUDA_VERSION >= 13000
TEST(MallocAsyncTest, CurrentPoolSetByLocationIsUsed) {
  ASSERT_SUCCESS(cudaFreeAsync(MallocAsync(kMiB, nullptr), nullptr));
  CUmemPoolProps properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                            {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemoryPool pool = nullptr;
  ASSERT_SUCCESS(cuMemPoolCreate(&pool, &properties));
  ASSERT_SUCCESS(cuMemSetMemPool(&properties.location, properties.allocType, pool));
  MallocAsync(10 * kMiB, nullptr);
  cuuint64_t used_bytes = 0;
  ASSERT_SUCCESS(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used_bytes));
  EXPECT_EQ(used_bytes, 10 * kMiB);
}
#endif

#if CUDA_VERSION >= 12050
using millpond::test::GreenContext;

void* FindDriverCall(const char* name) {
  void* function = nullptr;
  EXPECT_EQ(cuGetProcAddress(name, &function, 12050, 0, nullptr), CUDA_SUCCESS);
  return function;
}

TEST(GreenContextTest, FreeDoesNotInvalidateCaptureOnGreenStream) {
  void* unrelated = Malloc(8 * kMiB);
  const GreenContext green(FindDriverCall);
  void* pointer = MallocAsync(8 * kMiB, green.stream());
  ASSERT_SUCCESS(cudaStreamBeginCapture(green.stream(), cudaStreamCaptureModeRelaxed));
  ASSERT_SUCCESS(cudaMemsetAsync(pointer, 1, 8 * kMiB, green.stream()));
  ASSERT_SUCCESS(cudaFree(unrelated));
  cudaGraph_t graph = nullptr;
  ASSERT_SUCCESS(cudaStreamEndCapture(green.stream(), &graph));
  ASSERT_SUCCESS(cudaFreeAsync(pointer, green.stream()));
}

TEST(GreenContextTest, BlockFreedOnGreenDefaultStreamIsNotReusedEarly) {
  void* pointer = MallocAsync(8 * kMiB, nullptr);
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  const GreenContext green(FindDriverCall);
  ASSERT_SUCCESS(cuCtxPushCurrent(green.context()));
  ASSERT_SUCCESS(cudaMemsetAsync(pointer, 1, 8 * kMiB, nullptr));
  ASSERT_SUCCESS(cudaFreeAsync(pointer, nullptr));
  ASSERT_SUCCESS(cuCtxPopCurrent(nullptr));
  void* next = MallocAsync(8 * kMiB, nullptr);
  ASSERT_SUCCESS(cudaMemsetAsync(next, 2, 8 * kMiB, nullptr));
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  EXPECT_EQ(ReadByte(next, 7 * kMiB), 2);
}
#endif

}  // namespace
