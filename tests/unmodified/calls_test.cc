// Each interposed call has the ordering and the errors of the driver call that it replaces.
#include <cudaTypedefs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "tests/unmodified/cuda_helpers.h"

namespace {

TEST(MallocTest, FreeSynchronizesAllStreams) {
  const std::array streams = {CreateStream(), CreateStream()};
  for (int i = 0; i < 50; ++i) {
    void* pointer = Malloc(3 * kMiB + i);
    EXPECT_EQ(ToAddress(pointer) % 512, 0);
    ASSERT_SUCCESS(cudaMemsetAsync(pointer, i, 3 * kMiB, streams.at(i % 2)));
    ASSERT_SUCCESS(cudaFree(pointer));
    ASSERT_SUCCESS(cudaStreamQuery(streams.at(i % 2)));
  }
}

TEST(MallocTest, BlocksHaveTextureAlignment) {
  for (int i = 0; i < 20; ++i) {
    MallocAsync(100, nullptr);
    void* pointer = Malloc(1000);
    EXPECT_EQ(ToAddress(pointer) % 512, 0);
    ASSERT_SUCCESS(i % 2 == 0 ? cudaFree(pointer) : cudaFreeAsync(pointer, nullptr));
  }
  void* pitched = nullptr;
  std::size_t pitch = 0;
  ASSERT_SUCCESS(cudaMallocPitch(&pitched, &pitch, 1000, 10));
  EXPECT_EQ(pitch, 1024);
  ASSERT_SUCCESS(cudaMemset(pitched, 1, 10 * pitch));
  ASSERT_SUCCESS(cudaFree(pitched));
}

// NVIDIA does not document this for cuMemMap memory.
TEST(MallocTest, PitchedCopySpansPages) {
  constexpr std::size_t kPitch = 3 * kMiB;
  constexpr std::size_t kRows = 100;
  void* from = Malloc(kRows * kPitch);
  void* to = Malloc(kRows * kPitch);
  ASSERT_SUCCESS(cudaMemset(from, 7, kRows * kPitch));
  ASSERT_SUCCESS(cudaMemset(to, 0, kRows * kPitch));
  ASSERT_SUCCESS(
      cudaMemcpy2DAsync(to, kPitch, from, kPitch, kPitch - 1, kRows, cudaMemcpyDefault, nullptr));
  EXPECT_EQ(ReadByte(to, kRows * kPitch - 2), 7);
  EXPECT_EQ(ReadByte(to, kRows * kPitch - 1), 0);
}

TEST(MallocTest, ErrorsMatchTheDriver) {
  void* pointer = nullptr;
  CUdeviceptr address = 0;
  ASSERT_SUCCESS(cudaFree(nullptr));
  EXPECT_EQ(cuMemAlloc(&address, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cudaMalloc(&pointer, 4096 * kGiB), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaMallocAsync(&pointer, 4096 * kGiB, nullptr), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaMalloc(&pointer, SIZE_MAX), cudaErrorMemoryAllocation);
  pointer = Malloc(4 * kMiB);
  EXPECT_EQ(cudaFree(static_cast<char*>(pointer) + 512), cudaErrorInvalidValue);
  ASSERT_SUCCESS(cudaFree(pointer));
  EXPECT_EQ(cudaFree(pointer), cudaErrorInvalidValue);
  if (IsEmulated()) FindEmulator()->TakeViolations();  // The invalid frees are deliberate.
  ASSERT_SUCCESS(cudaMemset(Malloc(4 * kMiB), 1, 4 * kMiB));
  std::thread([&] { EXPECT_EQ(cuMemAlloc(&address, 1), CUDA_ERROR_INVALID_CONTEXT); }).join();
}

TEST(MallocTest, RangeAndFreeMemoryQueriesMatchTheDriver) {
  REQUIRE_IDLE_DEVICE();
  Malloc(5 * kMiB);
  const std::size_t initial_free_bytes = GetFreeBytes();
  void* pointer = Malloc(kGiB + 1);
  CUdeviceptr base = 0;
  std::size_t size = 0;
  ASSERT_SUCCESS(cuMemGetAddressRange(&base, &size, ToAddress(pointer) + kGiB / 2));
  EXPECT_EQ(std::pair(base, size), std::pair(ToAddress(pointer), kGiB + 1));
  ASSERT_SUCCESS(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, base + kGiB));
  EXPECT_EQ(size, kGiB + 1);
  EXPECT_LT(GetFreeBytes(), initial_free_bytes - kGiB + 64 * kMiB);
  ASSERT_SUCCESS(cudaFree(pointer));
  EXPECT_GT(GetFreeBytes(), initial_free_bytes - 64 * kMiB);
}

TEST(MallocTest, ManagedMemoryIsForwardedToTheDriver) {
  void* managed = nullptr;
  ASSERT_SUCCESS(cudaMallocManaged(&managed, 128 * kMiB));
  Malloc(1);
  ASSERT_SUCCESS(cudaFree(managed));
}

TEST(SymbolLookupTest, AllLookupMethodsReturnTheHook) {
  ASSERT_SUCCESS(cudaFree(nullptr));
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto look_up_symbol =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(driver, "cuGetProcAddress_v2"));
  std::array<void*, 5> entry_points = {reinterpret_cast<void*>(&cuMemAlloc),
                                       dlsym(driver, "cuMemAlloc_v2"),
                                       dlsym(RTLD_DEFAULT, "cuMemAlloc_v2")};
  void* nested_look_up = nullptr;
  ASSERT_SUCCESS(look_up_symbol("cuMemAlloc", &entry_points[3], 12000, 0, nullptr));
  ASSERT_SUCCESS(look_up_symbol("cuGetProcAddress", &nested_look_up, 12000, 0, nullptr));
  ASSERT_SUCCESS(reinterpret_cast<PFN_cuGetProcAddress_v12000>(nested_look_up)(
      "cuMemAlloc", &entry_points[4], 3020, 0, nullptr));
  for (void* entry_point : entry_points) {
    CUdeviceptr address = 0;
    ASSERT_SUCCESS(reinterpret_cast<PFN_cuMemAlloc_v3020>(entry_point)(&address, kMiB));
  }
}

TEST(MallocAsyncTest, CrossStreamReuseHasNoRace) {
  std::vector<std::thread> threads;
  threads.reserve(3);
  for (int seed = 0; seed < 3; ++seed) {
    threads.emplace_back([seed] {
      std::mt19937 random(seed);
      std::array<cudaStream_t, 4> streams = {nullptr, cudaStreamPerThread, CreateStream(),
                                             CreateStream()};
      for (int i = 0; i < 600; ++i) {
        cudaStream_t stream = streams.at(random() % 4);
        const std::size_t bytes = 1 + random() % (64 * kMiB >> random() % 12);
        void* pointer = MallocAsync(bytes, stream);
        ASSERT_SUCCESS(cudaMemsetAsync(pointer, 0, bytes, stream));
        ASSERT_SUCCESS(random() % 50 == 0 ? cudaFree(pointer) : cudaFreeAsync(pointer, stream));
        if (random() % 20 != 0) continue;
        ASSERT_SUCCESS(cudaStreamDestroy(std::exchange(streams[3], CreateStream())));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  ASSERT_SUCCESS(cudaDeviceSynchronize());
}

TEST(MallocAsyncTest, PerThreadEntryPointsResolveNullToThePerThreadStream) {
  PFN_cuMemAllocAsync_v11020 allocate = nullptr;
  PFN_cuMemFreeAsync_v11020 free = nullptr;
  constexpr auto kPerThread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  ASSERT_SUCCESS(cuGetProcAddress("cuMemAllocAsync", reinterpret_cast<void**>(&allocate), 12000,
                                  kPerThread, nullptr));
  ASSERT_SUCCESS(cuGetProcAddress("cuMemFreeAsync", reinterpret_cast<void**>(&free), 12000,
                                  kPerThread, nullptr));
  for (int i = 0; i < 4; ++i) {
    std::thread([&] {
      ASSERT_SUCCESS(cudaSetDevice(0));
      CUdeviceptr address = 0;
      ASSERT_SUCCESS(allocate(&address, 64 * kMiB, nullptr));
      ASSERT_SUCCESS(cuMemsetD8Async(address, 0, 64 * kMiB, CU_STREAM_PER_THREAD));
      ASSERT_SUCCESS(free(address, nullptr));
    }).join();
  }
}

TEST(MallocAsyncTest, ExportablePoolIsForwardedToTheDriver) {
  ASSERT_SUCCESS(cudaFree(nullptr));
  for (const auto handles : {cudaMemHandleTypeNone, cudaMemHandleTypePosixFileDescriptor}) {
    const cudaMemPoolProps properties{
        cudaMemAllocationTypePinned, handles, {cudaMemLocationTypeDevice, 0}};
    cudaMemPool_t pool = nullptr;
    ASSERT_SUCCESS(cudaMemPoolCreate(&pool, &properties));
    void* pointer = nullptr;
    ASSERT_SUCCESS(cudaMallocFromPoolAsync(&pointer, 100 * kMiB, pool, nullptr));
    ASSERT_SUCCESS(cudaFreeAsync(pointer, nullptr));
    ASSERT_SUCCESS(cudaMemPoolDestroy(pool));
  }
}

TEST(GraphCaptureTest, ConcurrentFreesDoNotInvalidateCapture) {
  cudaStream_t origin = CreateStream();
  cudaStream_t forked_stream = CreateStream();
  cudaStream_t uncaptured_stream = CreateStream();
  void* external_block = MallocAsync(kMiB, forked_stream);
  void* synchronous_block = Malloc(32 * kMiB);
  ASSERT_SUCCESS(cudaMemsetAsync(synchronous_block, 1, 32 * kMiB, uncaptured_stream));
  cudaEvent_t event = nullptr;
  ASSERT_SUCCESS(cudaEventCreate(&event));
  ASSERT_SUCCESS(cudaStreamSynchronize(forked_stream));

  ASSERT_SUCCESS(cudaStreamBeginCapture(origin, cudaStreamCaptureModeThreadLocal));
  ASSERT_SUCCESS(cudaEventRecord(event, origin));
  ASSERT_SUCCESS(cudaStreamWaitEvent(forked_stream, event));
  void* scratch = MallocAsync(8 * kMiB, forked_stream);
  ASSERT_SUCCESS(cudaMemsetAsync(scratch, 0, 8 * kMiB, forked_stream));
  ASSERT_SUCCESS(cudaMemsetAsync(external_block, 7, kMiB, forked_stream));
  ASSERT_SUCCESS(cudaFreeAsync(scratch, forked_stream));
  std::thread([&] {
    ASSERT_SUCCESS(cudaFree(synchronous_block));
    void* next = Malloc(32 * kMiB);
    EXPECT_NE(next, synchronous_block);
    ASSERT_SUCCESS(cudaFreeAsync(MallocAsync(8 * kMiB, uncaptured_stream), uncaptured_stream));
  }).join();
  ASSERT_SUCCESS(cudaEventRecord(event, forked_stream));
  ASSERT_SUCCESS(cudaStreamWaitEvent(origin, event));
  cudaGraph_t graph = nullptr;
  ASSERT_SUCCESS(cudaStreamEndCapture(origin, &graph));

  cudaGraphExec_t executable = nullptr;
  ASSERT_SUCCESS(cudaGraphInstantiate(&executable, graph, 0));
  for (int i = 0; i < 3; ++i) {
    ASSERT_SUCCESS(cudaGraphLaunch(executable, origin));
    ASSERT_SUCCESS(
        cudaMemsetAsync(MallocAsync(8 * kMiB, forked_stream), 0, 8 * kMiB, forked_stream));
  }
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  EXPECT_EQ(ReadByte(external_block), 7);
}

TEST(LifecycleTest, StreamOrderedBlockOutlivesReset) {
  void* pointer = MallocAsync(8 * kMiB, nullptr);
  ASSERT_SUCCESS(cudaMemset(pointer, 9, 8 * kMiB));
  ASSERT_SUCCESS(cudaDeviceReset());
  ASSERT_SUCCESS(cudaSetDevice(0));
  EXPECT_EQ(ReadByte(pointer), 9);
  ASSERT_SUCCESS(cudaFree(pointer));
}

TEST(LifecycleTest, DeviceIsUsableAfterReset) {
  REQUIRE_IDLE_DEVICE();
  for (int round = 0; round < 3; ++round) {
    ASSERT_SUCCESS(cudaSetDevice(0));
    cudaStream_t stream = CreateStream();
    ASSERT_SUCCESS(cudaFreeAsync(MallocAsync(kGiB, stream), stream));
    ASSERT_SUCCESS(cudaFreeAsync(MallocAsync(kGiB, cudaStreamPerThread), cudaStreamPerThread));
    void* leaked_block = Malloc(GetFreeBytes() / 2);
    ASSERT_SUCCESS(cudaMemset(leaked_block, round, kMiB));
    EXPECT_EQ(ReadByte(leaked_block), round);
    ASSERT_SUCCESS(cudaDeviceReset());
  }
}

TEST(LifecycleTest, FreeAtExitSucceedsAndForkedChildExitsNormally) {
  static struct Holder {
    ~Holder() {
      const cudaError_t error = cudaFree(pointer);
      if (error != cudaSuccess && error != cudaErrorCudartUnloading) _exit(3);
    }
    void* pointer;
  } holder;
  holder.pointer = Malloc(kMiB);
  int status = -1;
  if (fork() == 0) _exit(0);
  wait(&status);
  EXPECT_EQ(status, 0);
}

TEST(SharingTest, OtherProcessOpensIpcHandle) {
  Malloc(3 * kMiB);
  void* pointer = Malloc(100 * kMiB);
  ASSERT_SUCCESS(cudaMemset(static_cast<char*>(pointer) + 99 * kMiB, 42, 1));
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  cudaIpcMemHandle_t handle;
  ASSERT_SUCCESS(cudaIpcGetMemHandle(&handle, pointer));
  const std::string command = "/proc/" + std::to_string(getpid()) +
                              "/exe --gtest_also_run_disabled_tests --gtest_filter=*Importer";
  // IMPORTERS_PRELOAD lets the importer run without Millpond.
  if (const char* preload_value = std::getenv("IMPORTERS_PRELOAD"))
    setenv("LD_PRELOAD", preload_value, 1);
  FILE* importer = popen(command.c_str(), "w");  // NOLINT(bugprone-command-processor)
  std::fwrite(&handle, sizeof handle, 1, importer);
  ASSERT_EQ(pclose(importer), 0);
  EXPECT_EQ(ReadByte(pointer), 43);
}

TEST(SharingTest, IpcHandleChangesWhenAddressIsReused) {
  std::array<cudaIpcMemHandle_t, 3> handles{};
  void* pointer = Malloc(4 * kMiB);
  ASSERT_SUCCESS(cudaIpcGetMemHandle(&handles[0], pointer));
  ASSERT_SUCCESS(cudaIpcGetMemHandle(&handles[1], pointer));
  ASSERT_SUCCESS(cudaFree(pointer));
  ASSERT_SUCCESS(cudaIpcGetMemHandle(&handles[2], Malloc(4 * kMiB)));
  EXPECT_EQ(std::memcmp(&handles[0], &handles[1], sizeof handles[0]), 0);
  EXPECT_NE(std::memcmp(&handles[0], &handles[2], sizeof handles[0]), 0);
}

TEST(SharingTest, BlockUsedByCapturingPeerIsNotReused) {
  int count = 0;
  ASSERT_SUCCESS(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "Requires two GPUs.";
  void* shared = Malloc(8 * kMiB);
  ASSERT_SUCCESS(cudaSetDevice(1));
  ASSERT_SUCCESS(cudaDeviceEnablePeerAccess(0, 0));
  ASSERT_SUCCESS(cudaMemsetAsync(shared, 6, 8 * kMiB, CreateStream()));
  cudaStream_t capturing = CreateStream();
  ASSERT_SUCCESS(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  ASSERT_SUCCESS(cudaSetDevice(0));
  ASSERT_SUCCESS(cudaFree(shared));
  void* next = Malloc(8 * kMiB);
  EXPECT_NE(next, shared);
  cudaGraph_t graph = nullptr;
  ASSERT_SUCCESS(cudaStreamEndCapture(capturing, &graph));
  ASSERT_SUCCESS(cudaFree(next));
  EXPECT_EQ(Malloc(8 * kMiB), shared);
}

TEST(SharingTest, DISABLED_Importer) {
  cudaIpcMemHandle_t handle;
  ASSERT_EQ(std::fread(&handle, sizeof handle, 1, stdin), 1);
  void* pointer = nullptr;
  ASSERT_SUCCESS(cudaIpcOpenMemHandle(&pointer, handle, cudaIpcMemLazyEnablePeerAccess));
  EXPECT_EQ(ReadByte(pointer, 99 * kMiB), 42);
  ASSERT_SUCCESS(cudaMemset(pointer, 43, 1));
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  ASSERT_SUCCESS(cudaIpcCloseMemHandle(pointer));
}

TEST(SharingTest, CrossDeviceCopyAndPeerAccessSucceed) {
  int count = 0;
  ASSERT_SUCCESS(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "Requires two GPUs.";
  void* first = Malloc(8 * kMiB);
  ASSERT_SUCCESS(cudaMemset(first, 5, 8 * kMiB));
  ASSERT_SUCCESS(cudaDeviceSynchronize());
  ASSERT_SUCCESS(cudaSetDevice(1));
  void* second = Malloc(8 * kMiB);
  ASSERT_SUCCESS(cudaMemcpy(second, first, 8 * kMiB, cudaMemcpyDeviceToDevice));
  EXPECT_EQ(ReadByte(second, 7 * kMiB), 5);
  EXPECT_EQ(ReadByte(first, 7 * kMiB), 5);

  ASSERT_SUCCESS(cudaDeviceEnablePeerAccess(0, 0));
  ASSERT_SUCCESS(cudaMemsetAsync(first, 6, 8 * kMiB, CreateStream()));
  ASSERT_SUCCESS(cudaFree(first));
  ASSERT_SUCCESS(cudaSetDevice(0));
  ASSERT_SUCCESS(cudaMemset(Malloc(8 * kMiB), 0, 8 * kMiB));
}

}  // namespace
