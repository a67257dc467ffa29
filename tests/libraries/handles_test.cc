// Handle leases and guarded calls.
#include "bench/testbed/gemm.h"
#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceHandlesTest = AnyDevice;

// Squares a 64 by 64 matrix.
void SquareMatrix(Libraries& libraries, const Buffer& input, const Buffer& output,
                  CUstream stream) {
  const auto blas = libraries.Cublas(stream);
  libraries.Guard({"cublasSgemm", CublasStatus}, [&] {
    return bench::Gemm(blas, input.data(), input.data(), output.data(), 64, 64, 64);
  });
}
constexpr std::size_t kMatrixBytes = sizeof(float) * 64 * 64;

TEST_F(AnyDeviceHandlesTest, LeaseHasWorkspaceAndHandleCountEqualsConcurrency) {
  Libraries libraries(pool(), {.blas_workspace = 4 * kMiB});
  for (CUstream stream : {CreateUnattachedStream(), CreateAttachedStream(), CU_STREAM_LEGACY}) {
    const auto first = libraries.Cublas(stream);
    const auto second = libraries.Cublas(stream);
    const auto cublas_lt = libraries.CublasLt(stream);
    const auto cudnn = libraries.Cudnn(stream);
    EXPECT_NE(first.get(), second.get());
    EXPECT_EQ(cublas_lt.workspace().size(), 4 * kMiB);
    EXPECT_EQ(cudnn.workspace().data(), nullptr);
    EXPECT_EQ(libraries.statistics().workspace_bytes, 12 * kMiB);
    EXPECT_EQ(statistics().live_bytes, 12 * kMiB);
  }
  const LibraryStatistics after = libraries.statistics();
  EXPECT_EQ(after.cublas_handles, 2);
  EXPECT_EQ(after.cublas_lt_handles, 1);
  EXPECT_EQ(after.cudnn_handles, 1);
  EXPECT_EQ(after.workspace_bytes, 0);
}

using HandleQuotaTest = Emulated;

TEST_F(HandleQuotaTest, HandlesReplaceCacheAndNeverExceedTheQuota) {
  setenv("MILLPOND_OPTIONS", "limit=160MiB", 1);
  Start({});
  unsetenv("MILLPOND_OPTIONS");
  FreeBlock(AllocateBlock(150 * kMiB, nullptr), nullptr);
  Libraries libraries(pool(), {.blas_workspace = 4 * kMiB});
  // An emulated cuBLAS handle takes 64 MiB.
  const auto first = libraries.Cublas(Stream::Legacy());
  const auto second = libraries.Cublas(Stream::Legacy());
  EXPECT_LE(statistics().held_bytes, 32 * kMiB);
  EXPECT_THAT([&] { return libraries.Cublas(Stream::Legacy()); },
              ThrowsError(ErrorCode::kOutOfMemory, "cublasCreate exceeded the quota"));
  EXPECT_EQ(libraries.statistics().cublas_handles, 2);
  EXPECT_EQ(ExpectOutOfMemory(40 * kMiB, nullptr).shortage().bound, Bound::kQuota);
}

TEST_F(AnyDeviceHandlesTest, LeaseResetsPointerMode) {
  Libraries libraries(pool());
  const auto get_mode =
      internal::GetCublasLibrary().Find<int(cublasContext*, int*)>("cublasGetPointerMode_v2");
  EXPECT_EQ(internal::Cublas().set_pointer_mode(libraries.Cublas(Stream::Legacy()), 1), 0);
  int mode = -1;
  EXPECT_EQ(get_mode(libraries.Cublas(Stream::Legacy()), &mode), 0);
  EXPECT_EQ(mode, 0);
}

template <typename T>
concept HasWorkspace = requires(T&& lease) {
  std::forward<T>(lease).workspace();
};
static_assert(HasWorkspace<Lease<cublasLtContext>&> && !HasWorkspace<Lease<cublasLtContext>>);

TEST_F(AnyDeviceHandlesTest, HandleUsedAfterLeaseDoesNotWriteToFreedWorkspace) {
  Libraries libraries(pool(), {.blas_workspace = 4 * kMiB});
  CUstream stream = CreateUnattachedStream();
  const Buffer input(pool(), kMatrixBytes, stream);
  const Buffer output(pool(), kMatrixBytes, stream);
  cublasContext* handle = nullptr;
  void* workspace = nullptr;
  {
    const auto lease = libraries.Cublas(stream);
    handle = lease;
    workspace = lease.workspace().data();
  }
  const Block block = AllocateBlock(4 * kMiB, stream);
  ASSERT_EQ(block.pointer, workspace);
  EXPECT_EQ(bench::Gemm(handle, input.data(), input.data(), output.data(), 64, 64, 64), 0);
  FreeBlock(block, stream);
  // A write to the workspace would now be a write to unmapped memory.
  pool().EmptyCache();
  EXPECT_EQ(bench::Gemm(handle, input.data(), input.data(), output.data(), 64, 64, 64), 0);
}

TEST_F(AnyDeviceHandlesTest, EachGraphKeepsItsBlasWorkspace) {
  Libraries libraries(pool());
  CUstream stream = CreateUnattachedStream();
  const Buffer input(pool(), kMatrixBytes, stream);
  const Buffer output(pool(), kMatrixBytes, stream);
  SquareMatrix(libraries, input, output, stream);
  Capture retained(stream);
  SquareMatrix(libraries, input, output, stream);
  retained.End();
  {
    Capture dropped(stream);
    SquareMatrix(libraries, input, output, stream);
    dropped.End();
  }
  pool().EmptyCache();
  const Block concurrent_block = AllocateBlock(32 * kMiB, CreateUnattachedStream());
  retained.Launch();
  testbed().Synchronize();
  FreeBlock(concurrent_block, stream);
  EXPECT_GE(statistics().pending_bytes, 4 * kMiB);
}

class LibraryOomTest : public Emulated {
 protected:
  // Fills the device: `allocated_bytes` in one block, and the remainder cached.
  void FillDevice(std::size_t capacity, std::size_t allocated_bytes) {
    AllocateBlock(allocated_bytes, nullptr);
    FreeBlock(AllocateBlock(capacity - allocated_bytes - usage().library_bytes, nullptr), nullptr);
  }
  static int AllocateInLibrary(std::size_t bytes, int failure_status) {
    return machine().AllocateLibraryMemory(bytes) == CUDA_SUCCESS ? 0 : failure_status;
  }
};

TEST_F(LibraryOomTest, HandleCreationSucceedsWhenCacheFillsDevice) {
  Start({.capacity = 16 * kGiB});
  Libraries libraries(pool());
  FillDevice(16 * kGiB, 6 * kGiB);
  RunOnAnotherThread([&] { EXPECT_NE(libraries.Cublas(Stream::PerThread()).get(), nullptr); });
  EXPECT_EQ(libraries.statistics().retries, 1);
  EXPECT_GT(statistics().held_bytes, 15 * kGiB);

  machine().SetOtherProcessBytes(0, 16 * kGiB - usage().held_bytes - usage().library_bytes);
  RunOnAnotherThread([&] { EXPECT_NE(libraries.Cudnn(Stream::PerThread()).get(), nullptr); });
  EXPECT_EQ(libraries.statistics().retries, 2);
}

TEST_F(LibraryOomTest, HeadroomCoversSmallLibraryAllocationAndMakeRoomLargeOne) {
  Start({});
  AllocateBlock(60 * kGiB, nullptr);
  // Increasing sizes, each followed by a small allocated block, maximize the cache.
  for (std::size_t gib = 1; gib <= 18; ++gib) {
    const Block temporary = AllocateBlock(gib * kGiB, nullptr);
    AllocateBlock(16 * kMiB, nullptr);
    FreeBlock(temporary, nullptr);
  }
  EXPECT_GT(usage().held_bytes, 78 * kGiB);
  EXPECT_EQ(machine().AllocateLibraryMemory(8 * kMiB), CUDA_SUCCESS);
  EXPECT_NE(machine().AllocateLibraryMemory(2 * kGiB), CUDA_SUCCESS);
  pool().MakeRoom(2 * kGiB);
  EXPECT_EQ(machine().AllocateLibraryMemory(2 * kGiB), CUDA_SUCCESS);
}

TEST_F(LibraryOomTest, ShortLivedThreadsShareReleasableHandles) {
  Start({.capacity = 2 * kGiB});
  Libraries libraries(pool());
  const Buffer input(pool(), kMatrixBytes, Stream::Legacy());
  std::array<Buffer, 4> results;
  for (Buffer& result : results) result = Buffer(pool(), kMatrixBytes, Stream::Legacy());
  for (int round = 0; round < 2500; ++round) {
    std::array<std::thread, 4> threads;
    for (std::size_t i = 0; i < threads.size(); ++i) {
      threads.at(i) = StartThread([&, i] {
        SquareMatrix(libraries, input, results.at(i), CU_STREAM_PER_THREAD);
        MILLPOND_CUDA(StreamSynchronize, CU_STREAM_PER_THREAD);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
  EXPECT_LE(libraries.statistics().cublas_handles, 4);
  EXPECT_LE(libraries.statistics().peak_workspace_bytes, 4 * 32 * kMiB);
  EXPECT_LE(statistics().peak_held_bytes, 256 * kMiB);

  const Registration unexpected_callback = pool().OnPressure([](std::size_t) { ADD_FAILURE(); });
  pool().MakeRoom(2 * kGiB - 2 * kMiB);
  EXPECT_EQ(libraries.statistics().cublas_handles, 0);
  EXPECT_EQ(usage().library_bytes, 0);
}

TEST_F(LibraryOomTest, LeasedOrCapturedHandleIsNotDestroyed) {
  Start({.capacity = kGiB});
  Libraries libraries(pool());
  CUstream stream = CreateUnattachedStream();
  const auto leased = libraries.Cublas(stream);
  Capture capture(stream);
  (void)libraries.Cublas(stream);
  capture.End();
  ExpectOutOfMemory(kGiB - 100 * kMiB, stream);
  EXPECT_EQ(libraries.statistics().cublas_handles, 2);
}

TEST_F(LibraryOomTest, StickyErrorIsReportedWithoutRetry) {
  Start({.capacity = 16 * kGiB});
  Libraries libraries(pool());
  FreeBlock(AllocateBlock(kGiB, nullptr), nullptr);
  machine().RaiseStickyError(0, CUDA_ERROR_ASSERT);
  EXPECT_THAT([&] { (void)libraries.Cublas(Stream::Legacy()); },
              AllOf(ThrowsError(ErrorCode::kDeviceFault, "CUBLAS_STATUS_ALLOC_FAILED"),
                    ThrowsError(ErrorCode::kDeviceFault, "CUDA_ERROR_ASSERT"),
                    ThrowsError(ErrorCode::kDeviceFault, "Memory is not the cause")));
  EXPECT_EQ(libraries.statistics().retries, 0);
  EXPECT_EQ(usage().held_bytes, kGiB);
  machine().RaiseStickyError(0, CUDA_SUCCESS);
}

TEST_F(LibraryOomTest, OutOfMemoryStatusOfEachLibrarySucceedsWithinFewRetries) {
  for (const auto& [reader, status] : {std::pair(&CufftStatus, 2),
                                       {NcclStatus, 1},
                                       {CudaStatus, 2},
                                       {CudnnStatus, 4004},
                                       {CudnnStatus, 4000}}) {
    Start({.capacity = 8 * kGiB});
    Libraries libraries(pool());
    FillDevice(8 * kGiB, kGiB);
    const int failure_status = status;
    libraries.Guard({"A call", reader},
                    [&] { return AllocateInLibrary(3 * kGiB, failure_status); });
    EXPECT_LE(libraries.statistics().retries, 6);
    EXPECT_GT(usage().held_bytes, 3 * kGiB);
  }
}

TEST_F(LibraryOomTest, OtherStatusesAreReportedWithoutRetry) {
  Start({.capacity = 8 * kGiB});
  Libraries libraries(pool());
  int call_count = 0;
  const auto make_guarded_call = [&](GuardedCall call, int status) {
    return [&, call, status] { libraries.Guard(call, [&] { return ++call_count, status; }); };
  };
  EXPECT_THAT(make_guarded_call({"ncclAllReduce", NcclStatus}, 1),
              ThrowsError(ErrorCode::kLibrary, "8.00 GiB is free"));
  FillDevice(8 * kGiB, kGiB);
  EXPECT_THAT(
      make_guarded_call({"cublasSgemm", CublasStatus}, 7),
      ThrowsError(ErrorCode::kLibrary,
                  "cublasSgemm returned CUBLAS_STATUS_INVALID_VALUE. An argument is invalid"));
  EXPECT_THAT(make_guarded_call({"cudnnCreate", CudnnStatus}, 1002),
              ThrowsError(ErrorCode::kNoLibrary, "is incompatible with the driver"));
  EXPECT_THAT(make_guarded_call({"cudnnCreate", CudnnStatus}, 4003),
              ThrowsError(ErrorCode::kLibrary, "HOST_ALLOCATION"));
  EXPECT_THAT(make_guarded_call({"cublasSaxpy", CublasStatus, false}, 3),
              ThrowsError(ErrorCode::kOutOfMemory, "not repeated"));
  EXPECT_NO_THROW(make_guarded_call({"ncclCommInitRankConfig", NcclStatus}, 7)());
  EXPECT_EQ(call_count, 6);
  EXPECT_EQ(usage().held_bytes, 8 * kGiB);
}

TEST_F(LibraryOomTest, UnrecoverableOutOfMemoryReportsCallAndUsage) {
  Start({.capacity = 8 * kGiB});
  Libraries libraries(pool());
  FillDevice(8 * kGiB, 7 * kGiB);
  EXPECT_THAT(
      [&] {
        libraries.Guard({"cufftPlan1d", CufftStatus},
                        [] { return AllocateInLibrary(2 * kGiB, 2); });
      },
      AllOf(ThrowsError(
                ErrorCode::kOutOfMemory,
                "GPU 0: cufftPlan1d returned CUFFT_ALLOC_FAILED.\n  Pool:   7.00 GiB allocated"),
            ThrowsError(ErrorCode::kOutOfMemory, "smaller batch")));
}

TEST_F(LibraryOomTest, IncompatibleCudnnIsReportedAndCublasStillWorks) {
  for (const auto& [model, expected_message] :
       {std::pair(emulator::LibraryModel{.cudnn_version = 8907},
                  "libcudnn.so.9 is cuDNN 8.9.7, but Millpond needs cuDNN 9"),
        {{.cudnn_cuda_version = 14'010},
         "libcudnn.so.9 is cuDNN 9.19.0 for CUDA 14.1, and the driver supports CUDA 13.0"}}) {
    Start({.libraries = model});
    Libraries libraries(pool());
    EXPECT_THAT([&] { (void)libraries.Cudnn(Stream::Legacy()); },
                ThrowsError(ErrorCode::kNoLibrary, expected_message));
    EXPECT_NE(libraries.Cublas(Stream::Legacy()).get(), nullptr);
  }
}

}  // namespace
}  // namespace millpond::test
