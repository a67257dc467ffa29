// Memory in CUDA graphs.
#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceGraphsTest = AnyDevice;
using GraphsTest = Emulated;

constexpr std::size_t kGraphBlockBytes = 256 * kMiB;

TEST_F(AnyDeviceGraphsTest, MemoryStaysValidUntilGraphIsDestroyed) {
  for (const bool is_attached : {false, true}) {
    CUstream stream = is_attached ? CreateAttachedStream() : CreateUnattachedStream();
    {
      const Block input = AllocateBlock(kMiB, stream);
      Registration announcement = is_attached ? pool().AnnounceCapture(stream) : Registration();
      Capture capture(stream);
      FreeBlock(AllocateBlock(kGraphBlockBytes, stream), stream);
      FreeBlock(input, stream);
      capture.End();
      announcement.Reset();
      pool().EmptyCache();
      EXPECT_EQ(statistics().pending_bytes, kGraphBlockBytes + kMiB);
      CUstream other = CreateUnattachedStream();
      const Block concurrent_block = AllocateBlock(kGraphBlockBytes, other);
      capture.Launch();
      FreeBlock(concurrent_block, other);
    }
    EXPECT_EQ(WaitForGraphRelease(), 0);
  }
}

TEST_F(AnyDeviceGraphsTest, SecondAnnouncementDoesNotUseLegacyStreamDuringBlockingCapture) {
  CUstream blocking = nullptr;
  MILLPOND_CUDA(StreamCreate, &blocking, CU_STREAM_DEFAULT);
  CUstream second = CreateAttachedStream();
  const Block earlier_block = AllocateBlock(kMiB, CU_STREAM_LEGACY);
  testbed().EndBlock(earlier_block);
  {
    const Registration announcement = pool().AnnounceCapture(blocking);
    Capture capture(blocking);
    pool().Free(earlier_block.pointer, Stream::Legacy());
    const Registration second_announcement = pool().AnnounceCapture(second);
    capture.End();
  }
  MILLPOND_CUDA(StreamDestroy, blocking);
}

TEST_F(AnyDeviceGraphsTest, BlockUsedByCapturingStreamStaysValidForGraph) {
  CUstream owner = CreateAttachedStream();
  CUstream using_stream = CreateUnattachedStream();
  {
    const Block block = AllocateBlock(kGraphBlockBytes, owner);
    UseOnStream(block, using_stream, owner);
    Capture capture(using_stream);
    testbed().ReadBlock(block, using_stream);
    testbed().EndBlock(block);
    pool().Free(block.pointer, owner);
    capture.End();
    testbed().Synchronize();
    pool().EmptyCache();
    EXPECT_EQ(statistics().pending_bytes, kGraphBlockBytes);
    capture.Launch();
  }
  EXPECT_EQ(WaitForGraphRelease(), 0);
}

TEST_F(AnyDeviceGraphsTest, CallsOnOtherStreamsDoNotInvalidateCapture) {
  CUstream captured = CreateAttachedStream();
  CUstream other = CreateUnattachedStream();
  FreeBlock(AllocateBlock(kGraphBlockBytes, captured), captured);
  // Unannounced, as when a stream joins a capture by waiting on an event.
  Capture capture(captured);
  RunOnAnotherThread([&] {
    FreeBlock(AllocateBlock(2 * kGraphBlockBytes, other), other);
    pool().EmptyCache();
  });
  EXPECT_NO_THROW(capture.End());
}

TEST_F(AnyDeviceGraphsTest, BlockFreedInCaptureIsReusedOnlyByThatCapture) {
  CUstream stream = CreateUnattachedStream();
  {
    Capture capture(stream);
    Block latest = AllocateBlock(kGraphBlockBytes, stream);
    for (int layer = 0; layer < 50; ++layer)
      FreeBlock(std::exchange(latest, AllocateBlock(kGraphBlockBytes, stream)), stream);
    FreeBlock(latest, stream);
    capture.End();
    EXPECT_EQ(statistics().held_bytes, 2 * kGraphBlockBytes);
    EXPECT_EQ(statistics().pending_bytes, 2 * kGraphBlockBytes);
    EXPECT_EQ(pool().EmptyCache(), 0);

    Capture second_capture(stream);
    FreeBlock(AllocateBlock(kGraphBlockBytes, stream), stream);
    second_capture.End();
    const Block eager = AllocateBlock(kGraphBlockBytes, stream);
    capture.Launch(CreateUnattachedStream());
    second_capture.Launch(CreateUnattachedStream());
    FreeBlock(eager, stream);
  }
  EXPECT_EQ(WaitForGraphRelease(), 0);
}

TEST_F(AnyDeviceGraphsTest, CaptureBranchesDoNotShareBlocks) {
  CUstream origin = CreateUnattachedStream();
  CUstream branch = CreateUnattachedStream();
  {
    Capture capture(origin);
    const Block shared = AllocateBlock(kGraphBlockBytes, origin);
    UseOnStream(shared, branch, origin);
    FreeBlock(shared, origin);
    const Block left = AllocateBlock(kGraphBlockBytes, origin);
    FreeBlock(left, origin);
    const Block right = AllocateBlock(kGraphBlockBytes, branch);
    FreeBlock(right, branch);
    testbed().OrderStreams(branch, origin);
    capture.End();
    EXPECT_NE(left.pointer, shared.pointer);
    EXPECT_NE(right.pointer, left.pointer);
    capture.Launch();
  }
  EXPECT_EQ(WaitForGraphRelease(), 0);
}

TEST_F(AnyDeviceGraphsTest, GraphPoolSharesMemoryUntilAllGraphsAreDestroyed) {
  const GraphPool shared;
  CUstream launch_stream = CreateUnattachedStream();
  std::vector<std::unique_ptr<Capture>> graphs;
  for (int i = 0; i < 4; ++i) {
    CUstream stream = i % 2 == 0 ? CreateUnattachedStream() : CreateAttachedStream();
    Registration announcement = pool().AnnounceCapture(stream, shared);
    graphs.push_back(std::make_unique<Capture>(stream));
    const Block result = AllocateBlock(kGraphBlockBytes, stream);
    FreeBlock(AllocateBlock(kGraphBlockBytes, stream), stream);
    graphs.back()->End();
    announcement.Reset();
    graphs.back()->Launch();  // Only this writes `result`, which Delete checks.
    FreeBlock(result, stream);
    testbed().Synchronize();
  }
  EXPECT_EQ(statistics().held_bytes, 2 * kGraphBlockBytes);
  for (const auto& graph : graphs) graph->Launch(launch_stream);
  graphs.resize(1);
  testbed().Synchronize();
  EXPECT_EQ(pool().EmptyCache(), 0);
  graphs[0]->Launch(launch_stream);
  graphs.clear();
  EXPECT_EQ(WaitForGraphRelease(), 0);
}

TEST_F(AnyDeviceGraphsTest, RecordUseInCaptureKeepsEarlierBlockValid) {
  CUstream stream = CreateUnattachedStream();
  const Block weights = AllocateBlock(kGraphBlockBytes, stream);
  Capture capture(stream);
  pool().RecordUse(weights.pointer, stream);
  testbed().ReadBlock(weights, stream);
  capture.End();
  FreeBlock(weights, stream);
  EXPECT_EQ(pool().EmptyCache(), 0);
  EXPECT_NE(AllocateBlock(kGraphBlockBytes, stream).pointer, weights.pointer);
  capture.Launch();
  testbed().Synchronize();
  EXPECT_THAT(
      [&] {
        const Registration first = pool().AnnounceCapture(stream, GraphPool());
        const Registration second = pool().AnnounceCapture(stream, GraphPool());
      },
      ThrowsError(ErrorCode::kInvalidArgument, "another graph pool"));
}

TEST_F(GraphsTest, NoPoolOperationInvalidatesKnownCapture) {
  for (const bool is_announced : {false, true}) {
    Start({.capacity = 4 * kGiB});
    CUstream stream = CreateUnattachedStream();
    Libraries libraries(pool());
    (void)libraries.Cublas(stream);
    pool().Free(pool().AllocateShareable(kMiB, stream, Sharing::kIpc), stream);
    auto other = std::make_unique<Pool>(Device(0));
    (void)other->Allocate(kGiB, stream);
    Pool pinned(Device(0), Memory::kPinnedHost);
    pinned.Free(pinned.Allocate(kMiB, stream), stream);
    testbed().Synchronize();
    {
      const Registration announcement =
          is_announced ? pool().AnnounceCapture(stream) : Registration();
      Capture capture(stream);
      if (!is_announced) FreeBlock(AllocateBlock(kKiB, stream), stream);
      pool().EmptyCache();
      pinned.EmptyCache();
      other.reset();
      EXPECT_THROW(pool().MakeRoom(4 * kGiB), OutOfMemory);
      capture.End();
    }
    pool().MakeRoom(4 * kGiB);
    EXPECT_GT(pinned.EmptyCache(), 0);
  }
}

TEST_F(AnyDeviceGraphsTest, EarlierBlockFreedInCaptureIsReleasedWhileOtherGraphsExist) {
  UpdateOptions("limit=300MiB");
  CUstream first = CreateUnattachedStream();
  Capture long_lived_graph(first);
  FreeBlock(AllocateBlock(1, first), first);
  long_lived_graph.End();
  const Block earlier_block = AllocateBlock(kGraphBlockBytes, first);
  CUstream second = CreateUnattachedStream();
  testbed().OrderStreams(first, second);
  {
    Capture short_lived_graph(second);
    FreeBlock(earlier_block, second);
    short_lived_graph.End();
  }
  // The driver reports a graph's destruction asynchronously.
  for (int i = 0; i < 300 && statistics().held_bytes >= kGraphBlockBytes; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    pool().EmptyCache();
  }
  EXPECT_LT(statistics().held_bytes, kGraphBlockBytes);
}

TEST_F(AnyDeviceGraphsTest, CaptureOnBlockingStreamReusesLegacyStreamBlock) {
  UpdateOptions("limit=256MiB");
  FreeBlock(AllocateBlock(kGraphBlockBytes, nullptr), nullptr);
  CUstream blocking = nullptr;
  MILLPOND_CUDA(StreamCreate, &blocking, 0);
  {
    const Registration announcement = pool().AnnounceCapture(blocking);
    Capture capture(blocking);
    FreeBlock(AllocateBlock(kGraphBlockBytes, blocking), blocking);
    capture.End();
  }
  MILLPOND_CUDA(StreamDestroy, blocking);
  EXPECT_EQ(WaitForGraphRelease(), 0);
}

TEST_F(GraphsTest, DestroyedPoolReleasesMemoryAfterItsGraphIsDestroyed) {
  Start({.capacity = 4 * kGiB});
  CUstream stream = CreateUnattachedStream();
  {
    auto destroyed_pool = std::make_unique<Pool>(Device(0));
    Capture capture(stream);
    machine().Launch(stream, {AddressOf(destroyed_pool->Allocate(3 * kGiB, stream)), 3 * kGiB});
    capture.End();
    destroyed_pool.reset();
    ExpectOutOfMemory(2 * kGiB, stream);
    capture.Launch();
    testbed().Synchronize();
  }
  AllocateBlock(4 * kGiB, stream);
}

TEST_F(GraphsTest, RequestInCaptureRemapsPagesOrAdvisesMakeRoom) {
  using enum emulator::VirtualMemory;
  for (const auto memory : {kSupported, kUnsupported}) {
    Start({.capacity = 16 * kGiB, .virtual_memory = memory});
    CUstream stream = CreateAttachedStream();
    FragmentPool(6, kGiB, stream);
    FreeBlock(AllocateBlock(3 * kGiB, stream), stream);
    const Registration announcement = pool().AnnounceCapture(stream);
    Capture capture(stream);
    if (memory == kSupported) {
      FreeBlock(AllocateBlock(8 * kGiB, stream), stream);
    } else {
      EXPECT_THAT(ExpectOutOfMemory(8 * kGiB, stream).what(),
                  HasSubstr("MakeRoom before the capture"));
    }
    capture.End();
    capture.Launch();
    testbed().Synchronize();
  }
}

}  // namespace
}  // namespace millpond::test
