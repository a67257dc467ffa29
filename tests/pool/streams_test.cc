// When a freed block is reusable, and on which streams.
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceStreamsTest = AnyDevice;
using StreamsTest = Emulated;

constexpr std::size_t kBlockBytes = 256 * kMiB;

TEST_F(AnyDeviceStreamsTest, CrossStreamReuseWaitsOnDeviceAndNotOnHost) {
  for (const bool is_attached : {false, true}) {
    Start({}, {.limit = kBlockBytes});
    CUstream first = is_attached ? CreateAttachedStream() : CreateUnattachedStream();
    CUstream second = is_attached ? CreateAttachedStream() : CreateUnattachedStream();
    const Block block = AllocateBlock(kBlockBytes, first);
    testbed().StallStream(first);
    FreeBlock(block, first);
    const Block reused = AllocateBlock(kBlockBytes, second);
    EXPECT_EQ(reused.pointer, block.pointer);
    EXPECT_EQ(statistics().stream_waits, 1);
    EXPECT_EQ(statistics().host_waits, 0);
    FreeBlock(reused, second);
  }
}

TEST_F(AnyDeviceStreamsTest, CompletedBlockIsReusedAcrossStreamsWithoutWait) {
  for (CUstream first :
       {CreateUnattachedStream(), CreateAttachedStream(), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    FreeBlock(AllocateBlock(kBlockBytes, first), first);
    testbed().Synchronize();
  }
  EXPECT_EQ(statistics().held_bytes, kBlockBytes);
  EXPECT_EQ(statistics().stream_waits, 0);
}

TEST_F(AnyDeviceStreamsTest, RecordedUseCoversWorkEnqueuedUntilFree) {
  CUstream owner = CreateAttachedStream();
  for (CUstream using_stream : {CreateUnattachedStream(), CreateAttachedStream()}) {
    const Block block = AllocateBlock(kBlockBytes, owner);
    UseOnStream(block, using_stream, owner);
    testbed().StallStream(using_stream);
    testbed().ReadBlock(block, using_stream);
    FreeBlock(block, owner);
    EXPECT_EQ(statistics().pending_bytes, kBlockBytes);
    FreeBlock(AllocateBlock(kBlockBytes, owner), owner);
    pool().EmptyCache();
    EXPECT_EQ(statistics().held_bytes, 0);
  }
}

TEST_F(AnyDeviceStreamsTest, DeferredFreesCompleteWithoutMiss) {
  CUstream owner = CreateAttachedStream();
  const Block block = AllocateBlock(kKiB, owner);
  UseOnStream(block, CreateUnattachedStream(), owner);
  FreeBlock(block, owner);
  testbed().Synchronize();
  const std::uint64_t misses = statistics().misses;
  for (int i = 0; i < 100; ++i) FreeBlock(AllocateBlock(1, owner), owner);
  EXPECT_EQ(statistics().pending_bytes, 0);
  EXPECT_EQ(statistics().misses, misses);
}

TEST_F(AnyDeviceStreamsTest, StreamMayBeDestroyedWithQueuedWorkAndHandleReused) {
  UpdateOptions("limit=256MiB");
  for (int i = 0; i < 8; ++i) {
    CUstream stream = nullptr;
    MILLPOND_CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    Registration attachment = i % 4 < 2 ? pool().Attach(stream) : Registration();
    const Block block = AllocateBlock(kBlockBytes, stream);
    testbed().StallStream(stream);
    FreeBlock(block, stream);
    attachment.Reset();
    MILLPOND_CUDA(StreamDestroy, stream);
  }
  EXPECT_EQ(statistics().host_waits, 0);
}

TEST_F(AnyDeviceStreamsTest, BufferOnPerThreadStreamMayBeFreedByAnotherThread) {
  UpdateOptions("limit=256MiB");
  Buffer buffer;
  RunOnAnotherThread([&] {
    buffer = Buffer(pool(), kBlockBytes, Stream::PerThread());
    const Block block = testbed().BeginBlock(buffer.data(), kBlockBytes, CU_STREAM_PER_THREAD);
    testbed().StallStream(CU_STREAM_PER_THREAD);
    testbed().ReadBlock(block, CU_STREAM_PER_THREAD);
    testbed().EndBlock(block);
  });
  buffer.Reset();
  AllocateBlock(kBlockBytes, CreateUnattachedStream());
  EXPECT_EQ(statistics().held_bytes, kBlockBytes);
}

TEST_F(AnyDeviceStreamsTest, CallFromThreadWithoutContextLeavesNoContextCurrent) {
  CUstream stream = CreateUnattachedStream();
  std::thread([&] {
    for (const Stream requesting_stream : {Stream(stream), Stream::Legacy(), Stream::PerThread()}) {
      pool().Free(pool().Allocate(kBlockBytes, requesting_stream), requesting_stream);
    }
    CUcontext current = nullptr;
    MILLPOND_CUDA(CtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }).join();
  EXPECT_EQ(statistics().allocations, 3);
}

TEST_F(AnyDeviceStreamsTest, AttachRejectsPerThreadStream) {
  EXPECT_THAT([&] { (void)pool().Attach(Stream::PerThread()); },
              ThrowsError(ErrorCode::kInvalidArgument, "per-thread"));
}

TEST_F(StreamsTest, AllocateRejectsStreamOfAnotherDevice) {
  Start({.devices = 2});
  Pool other(Device(1));
  EXPECT_THAT([&] { (void)other.Allocate(1, CreateUnattachedStream()); },
              ThrowsError(ErrorCode::kInvalidArgument, "GPU 1"));
}

// An event recorded after the free would also cover a collective kernel that waits for the
// requesting stream, so waiting for that event would deadlock.
TEST_F(StreamsTest, EventRecordedAfterFreeIsNotAwaitedWhilePoolCanGrow) {
  Start({});
  CUstream first = CreateAttachedStream();
  FreeBlock(AllocateBlock(kGiB, first), first);
  machine().Launch(first, {.start_signal = 1, .wait_signal = 2});
  CUstream second = CreateAttachedStream();
  AllocateBlock(kGiB, second);
  machine().Launch(second, {.start_signal = 2, .wait_signal = 1});
  testbed().Synchronize();
  EXPECT_EQ(statistics().stream_waits, 0);
}

TEST_F(StreamsTest, RepeatedCrossStreamWaitsCauseGrowth) {
  Start({});
  const std::array streams = {CreateAttachedStream(), CreateAttachedStream()};
  for (int i = 0; i < 2000; ++i)
    FreeBlock(AllocateBlock(kGiB, streams.at(i % 2)), streams.at(i % 2));
  EXPECT_LT(statistics().stream_waits, 250);
  EXPECT_LE(statistics().held_bytes, 2 * kGiB + 64 * kMiB);
}

TEST_F(StreamsTest, SmallBlocksOnManyStreamsKeepPoolBounded) {
  Start({.lag = 8});
  std::vector<CUstream> streams(64);
  for (CUstream& stream : streams) stream = CreateAttachedStream();
  for (int i = 0; i < 30'000; ++i) {
    ++machine().clock();
    FreeBlock(AllocateBlock((i * 37 % 1000 + 1) * kKiB, streams[i / 3 % 64]), streams[i / 3 % 64]);
  }
  EXPECT_LE(statistics().held_bytes, 128 * kMiB);
}

}  // namespace
}  // namespace millpond::test
