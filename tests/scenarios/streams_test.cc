// Failures that users have reported for other allocators: streams, devices and process lifecycle.
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceStreamScenarioTest = AnyDevice;
using StreamScenarioTest = Emulated;

TEST_F(AnyDeviceStreamScenarioTest, NewStreamsInEachRoundDoNotGrowPool) {
  for (int round = 0; round < 100; ++round) {
    for (CUstream stream : {CreateUnattachedStream(), CreateAttachedStream()})
      FreeBlock(AllocateBlock(kGiB, stream), stream);
    testbed().Synchronize();
  }
  EXPECT_LE(statistics().peak_held_bytes, 2 * kGiB + 64 * kMiB);
}

TEST_F(StreamScenarioTest, DeferredFreesOnSlowStreamDoNotCauseOutOfMemory) {
  Start({.capacity = 12 * kGiB});
  CUstream owner = CreateAttachedStream();
  CUstream slow_stream = CreateUnattachedStream();
  for (int i = 0; i < 1000; ++i) {
    const Block block = AllocateBlock(100 * kMiB, owner);
    UseOnStream(block, slow_stream, owner);
    FreeBlock(block, owner);
  }
  EXPECT_GT(statistics().stream_waits, 0);
  EXPECT_EQ(statistics().host_waits, 0);
}

TEST_F(AnyDeviceStreamScenarioTest, PerThreadStreamsOfTwoThreadsAreDistinct) {
  const Block main_thread_block = AllocateBlock(64 * kMiB, CU_STREAM_PER_THREAD);
  testbed().StallStream(CU_STREAM_PER_THREAD);
  FreeBlock(main_thread_block, CU_STREAM_PER_THREAD);
  RunOnAnotherThread([&] {
    const Block other_thread_block = AllocateBlock(64 * kMiB, CU_STREAM_PER_THREAD);
    EXPECT_TRUE(other_thread_block.pointer != main_thread_block.pointer ||
                statistics().stream_waits == 1);
    FreeBlock(other_thread_block, CU_STREAM_PER_THREAD);
  });
}

TEST_F(StreamScenarioTest, StaticBufferIsDestroyedSafelyAfterDriverShutdown) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    // Exit handlers run in reverse order: Millpond's, the driver's, the buffer's, then this check.
    std::atexit([] { _exit(machine().CountViolations() == 0 ? 0 : 1); });
    static Buffer buffer;
    std::atexit([] { machine().ShutDown(); });
    machine().Reset({});
    buffer = Buffer(kMiB, Stream::PerThread());
    std::exit(2);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "");
}

TEST_F(StreamScenarioTest, ForkedChildFreesWithoutDriverCallAndCannotAllocate) {
  Start({});
  auto child_pool = std::make_unique<Pool>(Device(0));
  Buffer buffer(*child_pool, kMiB, CreateUnattachedStream());
  const pid_t child = fork();
  if (child == 0) {
    const std::uint64_t call_count = counts().calls;
    buffer.Reset();
    child_pool.reset();
    EXPECT_THAT([&] { AllocateBlock(1, nullptr); },
                ThrowsError(ErrorCode::kProcessState, "forked"));
    _exit(HasFailure() || counts().calls != call_count ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(StreamScenarioTest, PoolUsesNoOtherDevice) {
  machine().Reset({.devices = 2, .context_bytes = 567'000'000});
  Pool second(Device(1));
  second.Free(second.Allocate(kGiB, Stream::Legacy()), Stream::Legacy());
  EXPECT_EQ(Device::Current(), Device(0));
  EXPECT_EQ(second.EmptyCache(), kGiB);
  EXPECT_FALSE(usage(0).has_context);

  const internal::Context first(0);
  const internal::ContextScope scope(first);
  second.Free(second.Allocate(kGiB, Stream::PerThread()), Stream::PerThread());
  EXPECT_EQ(usage(1).held_bytes, kGiB);
  EXPECT_EQ(second.EmptyCache(), kGiB);
  EXPECT_EQ(Device::Current(), Device(0));
  EXPECT_EQ(usage(0).peak_held_bytes, 0);
  EXPECT_THAT(machine().TakeViolations(), IsEmpty());
}

TEST_F(StreamScenarioTest, HitSucceedsWhileReleaseBlocksOnCollective) {
  using enum emulator::VirtualMemory;
  for (const auto memory : {kSupported, kUnsupported}) {
    for (const bool is_attached : {true, false}) {
      Start({.capacity = 4 * kGiB, .devices = 2, .virtual_memory = memory, .mapping_blocks = true});
      CUstream stream = is_attached ? CreateAttachedStream() : CreateUnattachedStream();
      CUstream other = CreateUnattachedStream();
      const Block cached = AllocateBlock(kMiB, stream);
      AllocateBlock(kMiB, stream);
      FreeBlock(AllocateBlock(3 * kGiB, other), other);
      testbed().Synchronize();
      FreeBlock(cached, stream);
      machine().Launch(stream, {.start_signal = 1, .wait_signal = 2});

      std::thread releasing = StartThread([&] { pool().MakeRoom(3 * kGiB); });
      WaitUntilThreadBlocks();
      FreeBlock(AllocateBlock(kMiB, stream), stream);
      {
        const internal::Context second(1);
        const internal::ContextScope scope(second);
        machine().Launch(CU_STREAM_LEGACY, {.start_signal = 2, .wait_signal = 1});
      }
      releasing.join();
      EXPECT_LE(usage().held_bytes, kGiB);
    }
  }
}

}  // namespace
}  // namespace millpond::test
