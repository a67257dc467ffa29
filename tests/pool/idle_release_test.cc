// Cache decay on the background thread. tests/policy/cache_decay_test.cc covers its timing.
#include <chrono>

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

class IdleReleaseTest : public Emulated {
 protected:
  static constexpr std::chrono::milliseconds kShortTimeout{500};

  // With `active_stream`, the job keeps allocating 1 MiB meanwhile.
  bool WaitUntilReservedAtMost(std::size_t bytes,
                               std::chrono::milliseconds timeout = std::chrono::seconds(10),
                               CUstream active_stream = nullptr) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (statistics().held_bytes > bytes && std::chrono::steady_clock::now() < deadline) {
      if (active_stream != nullptr) AllocateAndFree(kMiB, active_stream);
      ++machine().clock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return statistics().held_bytes <= bytes;
  }
  void AllocateAndFree(std::size_t bytes, CUstream stream) {
    FreeBlock(AllocateBlock(bytes, stream), stream);
  }
};

TEST_F(IdleReleaseTest, IdlePoolKeepsOnlyAllocatedAndPreallocatedBytes) {
  Start({}, {.preallocate = kGiB, .idle_seconds = 0.05});
  CUstream stream = CreateAttachedStream();
  const Block allocated = AllocateBlock(100 * kMiB, stream);
  AllocateAndFree(4 * kGiB, stream);
  AllocateAndFree(4 * kGiB, CU_STREAM_LEGACY);
  EXPECT_TRUE(WaitUntilReservedAtMost(kGiB));
  EXPECT_FALSE(WaitUntilReservedAtMost(kGiB / 2, kShortTimeout));
  FreeBlock(allocated, stream);
}

TEST_F(IdleReleaseTest, ActivePoolReleasesCacheAboveRecentPeak) {
  for (const bool allow_unrecorded_uses : {false, true}) {
    Start({}, {.allow_unrecorded_uses = allow_unrecorded_uses, .idle_seconds = 0.2});
    CUstream stream = CreateAttachedStream();
    AllocateAndFree(6 * kGiB, stream);
    EXPECT_TRUE(WaitUntilReservedAtMost(256 * kMiB, std::chrono::seconds(10), stream));
  }
}

TEST_F(IdleReleaseTest, ZeroIdleSecondsKeepsCache) {
  Start({.capacity = 8 * kGiB}, {.idle_seconds = 0});
  AllocateAndFree(4 * kGiB, CreateAttachedStream());
  machine().SetOtherProcessBytes(0, 4 * kGiB - 100 * kMiB);
  EXPECT_FALSE(WaitUntilReservedAtMost(0, kShortTimeout));
  UpdateOptions("idle_seconds=0.1");
  EXPECT_TRUE(WaitUntilReservedAtMost(0));
}

TEST_F(IdleReleaseTest, UnsatisfiableRequestBesideAnotherProcessMakesNoMemoryCall) {
  Start({.capacity = 8 * kGiB});
  machine().SetOtherProcessBytes(0, 4 * kGiB);
  ExpectOutOfMemory(6 * kGiB, CreateUnattachedStream());
  EXPECT_EQ(usage().peak_held_bytes, 0);
  EXPECT_EQ(counts().memory_calls, 0);
}

TEST_F(IdleReleaseTest, DoesNotInvalidateUnannouncedCapture) {
  using enum emulator::VirtualMemory;
  for (const auto& [virtual_memory, allow_unrecorded_uses] :
       {std::pair(kSupported, false), {kSupported, true}, {kUnsupported, true}}) {
    Start({.virtual_memory = virtual_memory},
          {.allow_unrecorded_uses = allow_unrecorded_uses, .idle_seconds = 0.05});
    CUstream capturing = CreateUnattachedStream();
    AllocateAndFree(kGiB, CU_STREAM_LEGACY);
    Capture capture(capturing);
    const bool has_released = WaitUntilReservedAtMost(
        0, allow_unrecorded_uses ? kShortTimeout : std::chrono::seconds(10));
    EXPECT_TRUE(has_released || allow_unrecorded_uses);
    EXPECT_NO_THROW(capture.End());
  }
}

TEST_F(IdleReleaseTest, KeepsPagesThatWereInUseWhenALiveGraphWasCaptured) {
  Start({}, {.idle_seconds = 0.05});
  CUstream stream = CreateUnattachedStream();
  const Block input = AllocateBlock(kGiB, stream);
  {
    Capture capture(stream);
    AllocateAndFree(kKiB, stream);
    testbed().ReadBlock(input, stream);
    capture.End();
    AllocateAndFree(4 * kGiB, stream);
    FreeBlock(input, stream);
    EXPECT_TRUE(WaitUntilReservedAtMost(kGiB + 256 * kMiB));
    EXPECT_FALSE(WaitUntilReservedAtMost(kGiB - 1, kShortTimeout));
    capture.Launch();
    testbed().Synchronize();
  }
  EXPECT_TRUE(WaitUntilReservedAtMost(0));
}

}  // namespace
}  // namespace millpond::test
