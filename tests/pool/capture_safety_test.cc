// A pool must not invalidate a capture, and a finished capture must not restrict a pool.
#include <atomic>

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceCaptureTest = AnyDevice;
using CaptureSafetyTest = Emulated;

CUstream CreateBlockingStream() {
  CUstream stream = nullptr;
  MILLPOND_CUDA(StreamCreate, &stream, CU_STREAM_DEFAULT);
  return stream;
}

TEST_F(AnyDeviceCaptureTest, FinishedCaptureOnDestroyedStreamDoesNotBlockReuse) {
  UpdateOptions("limit=512MiB");
  CUstream stream = CreateBlockingStream();
  Capture capture(stream);
  FreeBlock(AllocateBlock(kMiB, stream), stream);
  EXPECT_FALSE(pool().AwaitDevice());
  capture.End();
  MILLPOND_CUDA(StreamDestroy, stream);
  for (int i = 0; i < 8; ++i) pool().FreeAfterDevice(pool().AllocateForAnyStream(256 * kMiB));
  EXPECT_TRUE(pool().AwaitDevice());
  EXPECT_GE(pool().EmptyCache(), 240 * kMiB);
  capture.Launch(CreateUnattachedStream());
  testbed().Synchronize();
}

TEST_F(AnyDeviceCaptureTest, UnannouncedCaptureThatCalledThePoolSurvivesContextOperations) {
  UpdateOptions("allow_unrecorded_uses=true");
  CUstream capturing = CreateUnattachedStream();
  CUstream other = CreateUnattachedStream();
  Capture capture(capturing);
  FreeBlock(AllocateBlock(kMiB, capturing), capturing);
  RunOnAnotherThread([&] {
    FreeBlock(AllocateBlock(64 * kMiB, other), other);
    pool().FreeAfterDevice(pool().AllocateForAnyStream(kMiB));
    pool().EmptyCache();
  });
  EXPECT_NO_THROW(capture.End());
}

TEST_F(AnyDeviceCaptureTest, AnnouncementCanRestartInsideCapture) {
  UpdateOptions("allow_unrecorded_uses=true");
  CUstream stream = CreateAttachedStream();
  CUstream other = CreateAttachedStream();
  const Block earlier_block = AllocateBlock(kMiB, stream);
  Registration announcement = pool().AnnounceCapture(stream);
  Capture capture(stream);
  FreeBlock(earlier_block, stream);
  announcement.Reset();
  const Block captured = AllocateBlock(kMiB, stream);
  const Registration other_announcement = pool().AnnounceCapture(other);
  announcement = pool().AnnounceCapture(stream);
  FreeBlock(captured, stream);
  EXPECT_NO_THROW(capture.End());
  announcement.Reset();
  EXPECT_NE(AllocateBlock(kMiB, stream).pointer, captured.pointer);
}

TEST_F(CaptureSafetyTest, MissDoesNotInvalidateCaptureThatBeginsOnBlockingStream) {
  Start({});
  CUstream blocking = CreateBlockingStream();
  CUstream requesting = CreateUnattachedStream();
  std::atomic<bool> is_done = false;
  std::thread misses = StartThread([&] {
    while (!is_done) EXPECT_EQ(pool().TryAllocate(kTiB, requesting), nullptr);
  });
  int invalidated_count = 0;
  for (int i = 0; i < 3000; ++i) {
    pool().Free(pool().Allocate(4 * kKiB, Stream::Legacy()), Stream::Legacy());
    MILLPOND_CUDA(StreamBeginCapture, blocking, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    CUgraph graph = nullptr;
    if (Driver().StreamEndCapture(blocking, &graph) != CUDA_SUCCESS) ++invalidated_count;
    if (graph != nullptr) Driver().GraphDestroy(graph);
  }
  is_done = true;
  misses.join();
  EXPECT_EQ(invalidated_count, 0);
}

TEST_F(AnyDeviceCaptureTest, FreeOnLegacyStreamFollowsWorkOnBlockingStreams) {
  UpdateOptions("limit=64MiB");
  CUstream blocking = CreateBlockingStream();
  CUstream requesting = CreateUnattachedStream();
  const Block block = AllocateBlock(64 * kMiB, CU_STREAM_LEGACY);
  testbed().Synchronize();
  testbed().StallStream(blocking);
  testbed().ReadBlock(block, blocking);
  testbed().EndBlock(block);
  pool().Free(block.pointer, Stream::Legacy());
  FreeBlock(AllocateBlock(64 * kMiB, requesting), requesting);
  testbed().Synchronize();
  MILLPOND_CUDA(StreamDestroy, blocking);
}

TEST_F(CaptureSafetyTest, MissOnThreadThatDoesNotUseLegacyStreamRecordsNoEventOnIt) {
  Start({});
  CUstream requesting = CreateAttachedStream();
  FreeBlock(AllocateBlock(kGiB, CU_STREAM_LEGACY), CU_STREAM_LEGACY);
  const std::uint64_t event_count = counts().event_records;
  RunOnAnotherThread([&] { AllocateBlock(kGiB, requesting); });
  EXPECT_EQ(counts().event_records, event_count);
}

TEST_F(CaptureSafetyTest, OptionalRequestNeverSynchronizes) {
  Start({});
  pool().Free(PrivatePool(pool()).Allocate(kGiB, Stream::Legacy()));
  EXPECT_NE(pool().TryAllocate(kGiB, CreateUnattachedStream()), nullptr);
  EXPECT_EQ(counts().host_syncs, 0);
}

TEST_F(CaptureSafetyTest, ContextEventOfOnePoolDoesNotInvalidateCaptureAnnouncedToAnother) {
  Start({});
  Pool other(Device(0));
  CUstream capturing = CreateUnattachedStream();
  std::atomic<bool> is_done = false;
  std::thread frees = StartThread([&] {
    while (!is_done) other.FreeAfterDevice(other.AllocateForAnyStream(kKiB));
  });
  for (int i = 0; i < 2000; ++i) {
    const Registration announcement = pool().AnnounceCapture(capturing);
    Capture capture(capturing);
    EXPECT_NO_THROW(capture.End());
  }
  is_done = true;
  frees.join();
}

TEST_F(CaptureSafetyTest, DestroyedPrivatePoolsAndStreamsDoNotAccumulate) {
  for (const std::size_t bytes : {4 * kKiB, 32 * kMiB}) {
    Start({});
    for (int i = 0; i < 1000; ++i) {
      pool().Free(PrivatePool(pool()).Allocate(bytes, Stream::Legacy()));
      CUstream stream = CreateBlockingStream();
      void* block = pool().Allocate(bytes, stream);
      pool().Bind(block, stream);
      MILLPOND_CUDA(StreamDestroy, stream);
      pool().Free(block);
    }
    EXPECT_LT(pool().snapshot().blocks.size(), 200);
    EXPECT_LE(statistics().peak_held_bytes, 128 * kMiB);
  }
}

}  // namespace
}  // namespace millpond::test
