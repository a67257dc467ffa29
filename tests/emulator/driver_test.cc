// Driver behavior that the emulator must reproduce. The GPU check runs the same tests on a device.
#include "bench/gpu/mapping.h"
#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

class AnyDeviceDriverTest : public AnyDevice {
 protected:
  static CUstreamCaptureStatus GetCaptureStatus(CUstream stream) {
    CUstreamCaptureStatus status{};
    MILLPOND_CUDA(StreamIsCapturing, stream, &status);
    return status;
  }
  static CUresult ClearCaptureDependencies(CUstream stream) {
    PFN_cuStreamUpdateCaptureDependencies_v11030 update = nullptr;
    internal::LoadCall(update, "cuStreamUpdateCaptureDependencies", 11030);
    return update(stream, nullptr, 0, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  }

  // Forks a capture to a second stream, runs `use_fork` on it and ends the capture with no join.
  template <typename Body>
  CUresult EndForkedCapture(const Body& use_fork) {
    CUstream origin = CreateUnattachedStream();
    CUstream fork = CreateUnattachedStream();
    const Block block = AllocateBlock(kMiB, origin);
    MILLPOND_CUDA(StreamBeginCapture, origin, CU_STREAM_CAPTURE_MODE_GLOBAL);
    testbed().ReadBlock(block, origin);
    testbed().OrderStreams(origin, fork);
    EXPECT_EQ(GetCaptureStatus(fork), CU_STREAM_CAPTURE_STATUS_ACTIVE);
    use_fork(block, fork);
    testbed().ReadBlock(block, origin);
    CUgraph graph = nullptr;
    const CUresult result = Driver().StreamEndCapture(origin, &graph);
    if (result == CUDA_SUCCESS) MILLPOND_CUDA(GraphDestroy, graph);
    EXPECT_EQ(GetCaptureStatus(fork), CU_STREAM_CAPTURE_STATUS_NONE);
    FreeBlock(block, origin);
    return result;
  }
};

TEST_F(AnyDeviceDriverTest, ForkWithoutWorkNeedsNoJoin) {
  EXPECT_EQ(EndForkedCapture([](const Block&, CUstream) {}), CUDA_SUCCESS);
}

TEST_F(AnyDeviceDriverTest, ForkWithWorkFailsAsUnjoined) {
  EXPECT_EQ(EndForkedCapture(
                [&](const Block& block, CUstream fork) { testbed().ReadBlock(block, fork); }),
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

TEST_F(AnyDeviceDriverTest, ForkWithClearedDependenciesNeedsNoJoin) {
  EXPECT_EQ(EndForkedCapture([&](const Block& block, CUstream fork) {
              testbed().ReadBlock(block, fork);
              EXPECT_EQ(ClearCaptureDependencies(fork), CUDA_SUCCESS);
            }),
            CUDA_SUCCESS);
  EXPECT_EQ(ClearCaptureDependencies(CreateUnattachedStream()), CUDA_ERROR_ILLEGAL_STATE);
}

using EmulatedDriverTest = Emulated;

TEST_F(EmulatedDriverTest, BlockingStreamEventWaitsForLegacyStreamAndPreservesCapture) {
  Start({.lag = 0});
  CUstream captured = nullptr;
  CUstream recording = nullptr;
  MILLPOND_CUDA(StreamCreate, &captured, CU_STREAM_DEFAULT);
  MILLPOND_CUDA(StreamCreate, &recording, CU_STREAM_DEFAULT);
  machine().Launch(CU_STREAM_LEGACY, {.wait_signal = 1});
  Capture capture(captured);
  CUevent event = testbed().RecordEvent(recording);
  capture.End();
  EXPECT_EQ(Driver().EventQuery(event), CUDA_ERROR_NOT_READY);
  machine().SetSignal(1);
  EXPECT_EQ(Driver().EventQuery(event), CUDA_SUCCESS);
}

TEST_F(EmulatedDriverTest, AllocationPriceIsInterpolatedBySize) {
  Start({});
  const auto measure_prices = [](std::size_t bytes) {
    const double start = counts().modelled_microseconds;
    CUdeviceptr address = 0;
    const bool is_allocated = Driver().MemAlloc(&address, bytes) == CUDA_SUCCESS;
    const double middle = counts().modelled_microseconds;
    if (is_allocated) MILLPOND_CUDA(MemFree, address);
    return std::pair(middle - start, counts().modelled_microseconds - middle);
  };
  EXPECT_EQ(measure_prices(512), std::pair(35.0, 30.0));
  EXPECT_EQ(measure_prices(2 * kMiB), std::pair(35.0, 30.0));
  EXPECT_EQ(measure_prices(80 * kMiB), std::pair(37.5, 52.5));  // Halfway from 32 to 128 MiB.
  EXPECT_EQ(measure_prices(2 * kGiB), std::pair(4095.5, 634.0));
  EXPECT_EQ(measure_prices(3584 * kMiB), std::pair(7530.5, 1092.0));
  EXPECT_EQ(measure_prices(kTiB), std::pair(35.0, 0.0));
}

TEST_F(EmulatedDriverTest, HostHandleIsNotChargedToDevice) {
  Start({.capacity = kGiB});
  CUmemAllocationProp properties = bench::kPageProperties;
  properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  CUmemGenericAllocationHandle handle = 0;
  MILLPOND_CUDA(MemCreate, &handle, 2 * kGiB, &properties, 0);
  EXPECT_EQ(usage().held_bytes, 0);
  EXPECT_EQ(usage().pinned_bytes, 2 * kGiB);
  MILLPOND_CUDA(MemRelease, handle);
  EXPECT_EQ(usage().pinned_bytes, 0);
  EXPECT_EQ(counts().modelled_microseconds, 2 * (200'000 + 19'000));
}

}  // namespace
}  // namespace millpond::test
