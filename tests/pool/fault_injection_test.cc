// Injects a failure into each driver and library call in turn, both once and persistently. After
// each failure the same request must succeed, the statistics must match the device's, and nothing
// may leak.
#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using enum emulator::VirtualMemory;

// Creating an emulated device is slow under ASan.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::array kErrors = {CUDA_ERROR_UNKNOWN};
#else
constexpr std::array kErrors = {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
#endif

class FaultInjectionTest : public Emulated {
 protected:
  // Checks that an error names its source, and that `call` succeeds once injection stops.
  template <typename Call>
  static std::invoke_result_t<Call> CallWithRetry(const Call& call) {
    try {
      return call();
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), ::testing::ContainsRegex("cu|CUDA|Out of|driver"));
      StopFaultInjection();
      return call();
    }
  }

  // Keeps faults out of the test's own driver calls.
  template <typename Call>
  static void RunWithoutFaults(const Call& call) {
    machine().SetCounting(false);
    call();
    machine().SetCounting(true);
  }

  // `live_bytes` is the allocated bytes that `job` leaves.
  void FailEachCall(const std::function<void(CUstream attached, CUstream unattached)>& job,
                    std::size_t live_bytes, emulator::Config config = {},
                    const Options& options = {}) {
    config.devices = 2;
    for (const auto memory : {kSupported, kUnsupported}) {
      config.virtual_memory = memory;
      for (const CUresult error : kErrors) {
        for (const bool is_persistent : {false, true}) {
          std::uint64_t call_index = 0;
          for (bool has_injected_fault = true; has_injected_fault;) {
            ++call_index;
            SCOPED_TRACE(::testing::Message() << "call " << call_index << " with " << error << ", "
                                              << is_persistent << ", " << (memory == kUnsupported));
            Start(config, options.With("idle_seconds=0"));
            CUstream attached = CreateAttachedStream();
            CUstream unattached = CreateUnattachedStream();
            const std::uint64_t start = counts().calls;
            machine().FailCall(call_index, error, is_persistent);
            ASSERT_NO_THROW(job(attached, unattached));
            StopFaultInjection();
            has_injected_fault = counts().calls - start >= call_index;
            VerifyAccounting(live_bytes);
            if (HasFailure()) return;
          }
          EXPECT_GT(call_index, 30);
        }
      }
    }
  }

 private:
  static void StopFaultInjection() { machine().FailCall(0, CUDA_SUCCESS, false); }

  void VerifyAccounting(std::size_t live_bytes) {
    testbed().Synchronize();
    pool().EmptyCache();
    EXPECT_EQ(statistics().live_bytes, live_bytes);
    EXPECT_EQ(statistics().pending_bytes, 0);
    EXPECT_EQ(statistics().held_bytes, usage().held_bytes);
    if (live_bytes == 0) {
      EXPECT_EQ(statistics().held_bytes, 0);
    }
    Stop();
    EXPECT_EQ(usage().library_bytes, 0);
    EXPECT_EQ(usage().pinned_bytes, 0);
  }
};

TEST_F(FaultInjectionTest, GrowthCrossStreamReuseRemapAndRelease) {
  const auto job = [&](CUstream first, CUstream second) {
    std::vector<Block> allocated(6);
    for (Block& block : allocated)
      block = CallWithRetry([&] { return AllocateBlock(8 * kMiB, first); });
    CallWithRetry([&] { UseOnStream(allocated[1], second, first); });
    for (const int i : {1, 3, 5}) CallWithRetry([&] { FreeBlock(allocated[i], first); });
    const Block remapped = CallWithRetry([&] { return AllocateBlock(28 * kMiB, second); });
    CallWithRetry([&] { FreeBlock(remapped, second); });
    CallWithRetry([&] { pool().MakeRoom(20 * kMiB); });
    CallWithRetry([&] { AllocateBlock(kKiB, second); });
    CallWithRetry([&] { pool().EmptyCache(); });
  };
  for (const bool allow_unrecorded_uses : {false, true}) {
    FailEachCall(job, 24 * kMiB + kKiB, {.capacity = 56 * kMiB},
                 {.allow_unrecorded_uses = allow_unrecorded_uses});
  }
}

TEST_F(FaultInjectionTest, GraphCaptures) {
  const auto job = [&](CUstream attached, CUstream unattached) {
    const GraphPool shared;
    for (CUstream stream : {attached, unattached}) {
      const Block earlier_block = CallWithRetry([&] { return AllocateBlock(2 * kMiB, stream); });
      Registration announcement =
          CallWithRetry([&] { return pool().AnnounceCapture(stream, shared); });
      std::optional<Capture> graph;
      RunWithoutFaults([&] { graph.emplace(stream); });
      const Block scratch = CallWithRetry([&] { return AllocateBlock(4 * kMiB, stream); });
      CallWithRetry([&] { pool().RecordUse(earlier_block.pointer, stream); });
      CallWithRetry([&] { FreeBlock(scratch, stream); });
      RunWithoutFaults([&] {
        graph->End();
        announcement.Reset();
        graph->Launch();
        testbed().Synchronize();
      });
      CallWithRetry([&] { FreeBlock(earlier_block, stream); });
      CallWithRetry([&] { pool().Trim(); });
      RunWithoutFaults([&] { graph.reset(); });
    }
  };
  FailEachCall(job, 0, {.capacity = 56 * kMiB});
}

TEST_F(FaultInjectionTest, SpecialAllocationsAndPeerAccess) {
  const auto job = [&](CUstream attached, CUstream unattached) {
    void* any_stream_block = CallWithRetry([&] { return pool().AllocateForAnyStream(6 * kMiB); });
    CallWithRetry([&] { pool().EnablePeerAccess(Device(1)); });
    CallWithRetry([&] { pool().FreeAfterDevice(any_stream_block); });
    void* shareable =
        CallWithRetry([&] { return pool().AllocateShareable(kMiB, unattached, Sharing::kIpc); });
    CallWithRetry([&] { pool().Bind(shareable, unattached); });
    CallWithRetry([&] { pool().Free(shareable); });
    PrivatePool private_pool(pool());
    void* private_block = CallWithRetry([&] { return private_pool.Allocate(3 * kMiB, attached); });
    CallWithRetry([&] { pool().Free(private_block); });
    CallWithRetry([&] { UpdateOptions("preallocate=20MiB"); });
    std::optional<Pool> pinned;
    CallWithRetry([&] { pinned.emplace(Device(0), Memory::kPinnedHost); });
    void* pinned_block = CallWithRetry([&] { return pinned->Allocate(kMiB, unattached); });
    CallWithRetry([&] { pinned->Free(pinned_block, unattached); });
    CallWithRetry([&] { pinned->EmptyCache(); });
    RunWithoutFaults([&] { pinned.reset(); });
  };
  FailEachCall(job, 0, {.capacity = 56 * kMiB});
}

TEST_F(FaultInjectionTest, HostOverflow) {
  const auto job = [&](CUstream attached, CUstream unattached) {
    const bool has_pages = statistics().backing == Backing::kVirtualMemory;
    CallWithRetry([&] { UpdateOptions(has_pages ? "limit=0,host_overflow=8MiB" : ""); });
    for (CUstream stream : {attached, unattached}) {
      const Block block = CallWithRetry([&] { return AllocateBlock(6 * kMiB, stream); });
      CallWithRetry([&] { FreeBlock(block, stream); });
    }
    CallWithRetry([&] { pool().EmptyCache(); });
  };
  testing::internal::CaptureStderr();  // Each of the many pools prints one warning.
  FailEachCall(job, 0);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("host_overflow serves"));
}

TEST_F(FaultInjectionTest, HandlesAndConvolutions) {
  constexpr ConvShape kShape{
      .in_channels = 4, .out_channels = 4, .input = {8, 8}, .filter = {3, 3}};
  for (const bool is_legacy : {false, true}) {
    const auto job = [&](CUstream attached, CUstream unattached) {
      std::optional<Libraries> libraries;
      CallWithRetry([&] { libraries.emplace(pool()); });
      for (CUstream stream : {attached, unattached}) {
        CallWithRetry([&] { static_cast<void>(libraries->Cublas(stream)); });
        CallWithRetry([&] { static_cast<void>(libraries->CublasLt(stream)); });
      }
      char* data =
          static_cast<char*>(CallWithRetry([&] { return pool().Allocate(3 * kMiB, attached); }));
      std::optional<Convolutions> convolutions(std::in_place, *libraries);
      const ConvTensors tensors{data, data + kMiB, data + 2 * kMiB};
      CallWithRetry([&] {
        if (!is_legacy)
          return static_cast<void>(
              convolutions->Run(ConvPass::kForward, kShape, tensors, attached));
        convolutions->Choose(ConvPass::kForward, kShape, tensors, attached);
      });
      CallWithRetry([&] { pool().Free(data, attached); });
      RunWithoutFaults([&] {
        convolutions.reset();
        libraries.reset();
      });
    };
    FailEachCall(
        job, 0,
        {.capacity = 4 * kGiB,
         .libraries = {.convolution_kernel_bytes = 0, .algorithms = {{1, kMiB, 1}, {0, 0, 2}}}});
  }
}

}  // namespace
}  // namespace millpond::test
