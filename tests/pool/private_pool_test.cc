// Private pools, bound blocks, AllocateAt and allow_unrecorded_uses.
#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDevicePrivatePoolTest = AnyDevice;
using PrivatePoolTest = Emulated;

TEST_F(AnyDevicePrivatePoolTest, FreeBlocksAreExclusiveToPrivatePoolAndStream) {
  CUstream stream = CreateAttachedStream();
  std::optional<PrivatePool> private_pool(pool());
  void* first = private_pool->Allocate(64 * kMiB, stream);
  EXPECT_EQ(pool().Find(first)->private_pool, private_pool->id());
  EXPECT_THAT([&] { pool().Free(first, stream); },
              ThrowsError(ErrorCode::kInvalidArgument, "private"));
  pool().Free(first);
  pool().EmptyCache();
  EXPECT_EQ(private_pool->cached_bytes(), 64 * kMiB);

  const Block ordinary_block = AllocateBlock(64 * kMiB, stream);
  void* other_stream_block = private_pool->Allocate(64 * kMiB, CreateUnattachedStream());
  EXPECT_NE(ordinary_block.pointer, first);
  EXPECT_NE(other_stream_block, first);
  FreeBlock(ordinary_block, stream);

  Capture graph(stream);
  EXPECT_EQ(private_pool->Allocate(64 * kMiB, stream), first);
  pool().Free(first);
  graph.End();
  private_pool.reset();
  pool().Free(other_stream_block);
  EXPECT_EQ(statistics().pending_bytes, 0);
  EXPECT_EQ(pool().Trim(), statistics().peak_held_bytes - statistics().held_bytes);
  EXPECT_GE(statistics().held_bytes, 128 * kMiB) << "Release requires a device synchronization.";
}

TEST_F(PrivatePoolTest, MemoryOfDestroyedPrivatePoolIsReclaimedBeforeFailure) {
  Start({.capacity = kGiB});
  {
    PrivatePool private_pool(pool());
    CUstream stream = CreateUnattachedStream();
    void* pointer = private_pool.Allocate(768 * kMiB, stream);
    machine().Launch(stream, {AddressOf(pointer), 768 * kMiB, /*writes=*/true});
    pool().Free(pointer);
    ExpectOutOfMemory(768 * kMiB, nullptr);
  }
  FreeBlock(AllocateBlock(768 * kMiB, nullptr), nullptr);
}

TEST_F(PrivatePoolTest, PrivateBlockIsReusedOnlyAfterRecordedUseCompletes) {
  Start({.capacity = kGiB});
  PrivatePool private_pool(pool());
  CUstream allocating_stream = CreateAttachedStream();
  CUstream other = CreateAttachedStream();
  for (int round = 0; round < 3; ++round) {
    void* pointer = private_pool.Allocate(768 * kMiB, allocating_stream);
    machine().Launch(allocating_stream, {AddressOf(pointer), kMiB, /*writes=*/true});
    machine().Launch(other, {AddressOf(pointer) + kMiB, kMiB, /*writes=*/true});
    machine().Launch(round % 2 == 0 ? allocating_stream : other,
                     {AddressOf(pointer) + 2 * kMiB, kMiB, true});
    MILLPOND_CUDA(StreamSynchronize, allocating_stream);
    pool().RecordUse(pointer, other);
    pool().Free(pointer);
  }
  EXPECT_EQ(statistics().count(SlowPathStage::kHostWait), 2);
}

TEST_F(AnyDevicePrivatePoolTest, AllocateAtAcceptsOnlyFreeAlignedRangeOfSamePool) {
  CUstream stream = CreateAttachedStream();
  PrivatePool private_pool(pool());
  auto* base = static_cast<char*>(private_pool.Allocate(8 * kMiB, stream));
  const auto is_rejected = ThrowsError(ErrorCode::kInvalidPointer, "not free");
  EXPECT_THAT([&] { private_pool.AllocateAt(base, kMiB, stream); }, is_rejected);
  pool().Free(base);
  EXPECT_THAT([&] { pool().AllocateAt(base, kMiB, stream); }, is_rejected);
  EXPECT_THAT([&] { private_pool.AllocateAt(base + 1, kMiB, stream); }, is_rejected);
  private_pool.AllocateAt(base + 2 * kMiB, 1000, stream);
  EXPECT_EQ(pool().Find(base + 2 * kMiB)->requested, 1000);
  EXPECT_EQ(pool().Find(base), std::nullopt);
  pool().Free(base + 2 * kMiB);
}

TEST_F(PrivatePoolTest, BoundBlockOutlivesStreamAndIsSafeFromHandleReuse) {
  Start({.capacity = kGiB});
  CUstream stream = nullptr;
  MILLPOND_CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  void* pointer = pool().Allocate(768 * kMiB, stream);
  EXPECT_THAT([&] { pool().Free(pointer); }, ThrowsError(ErrorCode::kInvalidArgument, "not bound"));
  pool().Bind(pointer, stream);
  machine().Launch(stream, {AddressOf(pointer), 768 * kMiB, /*writes=*/true});
  MILLPOND_CUDA(StreamDestroy, stream);
  pool().Free(pointer);

  CUstream recycled_stream = CreateUnattachedStream();
  ASSERT_EQ(recycled_stream, stream);
  FreeBlock(AllocateBlock(768 * kMiB, recycled_stream), recycled_stream);
  EXPECT_EQ(statistics().host_waits, 1);
}

TEST_F(PrivatePoolTest, UnrecordedUsesDelayCrossStreamReuseUntilDeviceWorkCompletes) {
  Start({}, {.allow_unrecorded_uses = true});
  CUstream owner = CreateAttachedStream();
  CUstream reader = CreateUnattachedStream();
  CUstream third = CreateAttachedStream();
  const Block block = AllocateBlock(256 * kMiB, owner);
  testbed().Synchronize();
  testbed().ReadBlock(block, reader);
  testbed().EndBlock(block);
  pool().Free(block.pointer, owner);
  const Block early = AllocateBlock(256 * kMiB, third);
  EXPECT_NE(early.pointer, block.pointer);
  machine().clock() += 1000;
  const Block late = AllocateBlock(256 * kMiB, third);
  EXPECT_EQ(late.pointer, block.pointer);
  EXPECT_EQ(statistics().host_waits + statistics().stream_waits, 0);
  for (const Block& allocated_block : {early, late}) FreeBlock(allocated_block, third);
}

TEST_F(PrivatePoolTest, UnrecordedUsesDoNotLivelockFailingRequestDuringConcurrentFrees) {
  Start({.capacity = kGiB}, {.allow_unrecorded_uses = true});
  CUstream stream = CreateAttachedStream();
  const std::vector<Block> allocated = FragmentPool(200, 2 * kMiB + 256, stream);
  std::atomic<bool> has_failed = false;
  std::thread other = StartThread([&] {
    while (!has_failed) pool().Free(pool().Allocate(512, stream), stream);
  });
  ExpectOutOfMemory(600 * kMiB, nullptr);
  has_failed = true;
  other.join();
  EXPECT_LE(statistics().host_waits, 2);
  for (const Block& block : allocated) FreeBlock(block, stream);
}

TEST_F(PrivatePoolTest, UnrecordedUsesLetCaptureReuseBlockFreedBeforeIt) {
  Start({.capacity = kGiB}, {.allow_unrecorded_uses = true});
  CUstream stream = CreateAttachedStream();
  FreeBlock(AllocateBlock(768 * kMiB, stream), stream);
  testbed().Synchronize();
  const Registration announcement = pool().AnnounceCapture(stream);
  Capture graph(stream);
  FreeBlock(AllocateBlock(768 * kMiB, stream), stream);
  graph.End();
}

TEST_F(PrivatePoolTest, UnrecordedUsesMakeFreeOnPeerStreamWaitForBothDevices) {
  Start({.devices = 2}, {.allow_unrecorded_uses = true});
  pool().EnablePeerAccess(Device(1));
  const internal::Context peer(1);
  CUstream peer_stream = nullptr;
  {
    const internal::ContextScope scope(peer);
    peer_stream = CreateUnattachedStream();
  }
  const Registration attached = pool().Attach(peer_stream);
  void* pointer = pool().Allocate(64 * kMiB, peer_stream);
  machine().Launch(CreateUnattachedStream(), {AddressOf(pointer), 64 * kMiB});
  pool().Free(pointer, peer_stream);
  EXPECT_EQ(pool().Trim(), 0);
  EXPECT_EQ(pool().EmptyCache(), 64 * kMiB);
}

}  // namespace
}  // namespace millpond::test
