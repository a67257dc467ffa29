// Allocation and free on one stream, and the pool's statistics, snapshots and events.
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceBlocksTest = AnyDevice;
using BlocksTest = Emulated;

using ::testing::Field;

TEST_F(AnyDeviceBlocksTest, BlocksAreAlignedAndCounted) {
  CUstream stream = CreateAttachedStream();
  std::size_t total_bytes = 0;
  for (const std::size_t bytes : {std::size_t{1}, 255 * kKiB + 1, kMiB, 33 * kMiB + 7}) {
    EXPECT_EQ(AddressOf(AllocateBlock(bytes, stream).pointer) % kAlignment, 0);
    total_bytes += bytes;
  }
  EXPECT_EQ(statistics().live_bytes, total_bytes);
  EXPECT_EQ(statistics().live_blocks, 4);
  EXPECT_GE(statistics().held_bytes, total_bytes + statistics().cached_bytes);
}

TEST_F(AnyDeviceBlocksTest, ZeroByteAllocationReturnsNull) {
  EXPECT_EQ(pool().Allocate(0, Stream::Legacy()), nullptr);
  pool().Free(nullptr, Stream::Legacy());
  pool().RecordUse(nullptr, Stream::Legacy());
  EXPECT_EQ(statistics().held_bytes, 0);
}

TEST_F(AnyDeviceBlocksTest, BestFitIsSelectedAndAdjacentFreeBlocksCoalesce) {
  CUstream stream = CreateAttachedStream();
  std::vector<Block> blocks;
  for (const std::size_t mib : {8, 2, 4, 2, 6, 2})
    blocks.push_back(AllocateBlock(mib * kMiB, stream));
  for (const int i : {0, 2, 4}) FreeBlock(blocks[i], stream);
  const Block best_fit = AllocateBlock(5 * kMiB, stream);
  EXPECT_EQ(best_fit.pointer, blocks[4].pointer);
  FreeBlock(blocks[1], stream);
  EXPECT_EQ(AllocateBlock(14 * kMiB, stream).pointer, blocks[0].pointer);
}

TEST_F(BlocksTest, HitOnAttachedStreamMakesNoDriverCall) {
  Start({});
  for (CUstream stream : {CreateAttachedStream(), CU_STREAM_LEGACY}) {
    for (const std::size_t bytes : {kKiB, kGiB}) FreeBlock(AllocateBlock(bytes, stream), stream);
    const std::uint64_t before = counts().calls;
    for (int i = 1; i < 100; ++i) FreeBlock(AllocateBlock(i * kKiB / 100, stream), stream);
    EXPECT_EQ(counts().calls, before);
  }
}

TEST_F(BlocksTest, UnattachedStreamCostsTwoQueriesPerCallAndOneEventPerFree) {
  Start({});
  CUstream stream = CreateUnattachedStream();
  for (int i = 0; i < 10'000; ++i) FreeBlock(AllocateBlock(kMiB, stream), stream);
  const emulator::Counts before = counts();
  FreeBlock(AllocateBlock(kMiB, stream), stream);
  EXPECT_EQ(counts().calls - before.calls, 5);
  EXPECT_EQ(counts().event_records - before.event_records, 1);
}

TEST_F(AnyDeviceBlocksTest, InvalidPointerThrowsAndLeavesPoolUnchanged) {
  CUstream stream = CreateAttachedStream();
  const Block allocated = AllocateBlock(4096, stream);
  const Block freed = AllocateBlock(4096, stream);
  FreeBlock(freed, stream);
  int host_variable = 0;
  for (const auto& [pointer, expected_message] :
       {std::pair<void*, const char*>(freed.pointer, "double free"),
        {static_cast<char*>(allocated.pointer) + 256, "points 256 bytes into"},
        {&host_variable, "outside this pool"}}) {
    void* invalid_pointer = pointer;
    EXPECT_THAT([&] { pool().Free(invalid_pointer, stream); },
                ThrowsError(ErrorCode::kInvalidPointer, expected_message));
    EXPECT_THAT([&] { pool().RecordUse(invalid_pointer, stream); },
                ThrowsError(ErrorCode::kInvalidPointer, expected_message));
  }
  EXPECT_EQ(statistics().live_bytes, 4096);
  FreeBlock(allocated, stream);
  EXPECT_EQ(AllocateBlock(8192, stream).pointer, allocated.pointer);
}

TEST_F(AnyDeviceBlocksTest, OversizedRequestIsRejected) {
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, kLargestRequest + 1}) {
    EXPECT_THAT([&] { AllocateBlock(bytes, nullptr); },
                ThrowsError(ErrorCode::kInvalidArgument, "exceeds the maximum allocation size"));
    EXPECT_THAT([&] { pool().MakeRoom(bytes); },
                ThrowsError(ErrorCode::kInvalidArgument, "exceeds the maximum allocation size"));
  }
  EXPECT_THAT(ExpectOutOfMemory(kLargestRequest, nullptr).what(), HasSubstr("request-beyond-card"));
  EXPECT_EQ(statistics().held_bytes, 0);
}

TEST_F(AnyDeviceBlocksTest, InvalidDeviceIsRejected) {
  for (const int ordinal : {-1, 99}) {
    EXPECT_THAT([&] { Pool{Device(ordinal)}; }, ThrowsError(ErrorCode::kInvalidArgument, "no GPU"));
    EXPECT_THAT([&] { Pool::Default(Device(ordinal)); },
                ThrowsError(ErrorCode::kInvalidArgument, "no GPU"));
  }
}

TEST_F(AnyDeviceBlocksTest, BufferOwnsItsBlock) {
  Buffer outer;
  {
    Buffer inner(pool(), 1000, CreateUnattachedStream());
    EXPECT_NE(inner.data<float>(), nullptr);
    outer = std::move(inner);
  }
  EXPECT_EQ(statistics().live_bytes, 1000);
  outer = Buffer(pool(), 10, Stream::Legacy());
  EXPECT_EQ(statistics().live_bytes, 10);
  void* released = outer.Release();
  outer.Reset();
  EXPECT_EQ(statistics().live_bytes, 10);
  pool().Free(released, Stream::Legacy());
  EXPECT_EQ(statistics().peak_live_bytes, 1010);
  pool().ResetPeaks();
  EXPECT_EQ(statistics().peak_live_bytes, 0);
}

TEST_F(AnyDeviceBlocksTest, SnapshotCoversAllReservedBytes) {
  CUstream stream = CreateAttachedStream();
  const Block allocated = AllocateBlock(1000, stream);
  const Block shared = AllocateBlock(3 * kMiB, stream);
  UseOnStream(shared, CreateUnattachedStream(), stream);
  FreeBlock(shared, stream);
  const Snapshot snapshot = pool().snapshot();
  std::size_t total_bytes = 0;
  for (const BlockInfo& block : snapshot.blocks) total_bytes += block.size;
  EXPECT_EQ(total_bytes, snapshot.statistics.held_bytes);
  EXPECT_EQ(snapshot.statistics.pending_bytes, 3 * kMiB);
  EXPECT_THAT(snapshot.blocks,
              ::testing::Contains(AllOf(Field(&BlockInfo::address, AddressOf(allocated.pointer)),
                                        Field(&BlockInfo::requested, 1000),
                                        Field(&BlockInfo::stream, Stream(stream)),
                                        Field(&BlockInfo::state, BlockState::kLive))));
}

TEST_F(AnyDeviceBlocksTest, ObserverReceivesEveryEventAndMayCallPool) {
  std::vector<Event::Kind> kinds;
  Registration observer = pool().Observe([&](const Event& event) {
    EXPECT_EQ(event.sequence, kinds.size());
    EXPECT_LE(statistics().live_bytes, kMiB);
    kinds.push_back(event.kind);
  });
  const Block block = AllocateBlock(kMiB, nullptr);
  UseOnStream(block, CreateUnattachedStream(), nullptr);
  FreeBlock(block, nullptr);
  pool().EmptyCache();
  ExpectOutOfMemory(kLargestRequest, nullptr);
  observer.Reset();
  AllocateBlock(kMiB, nullptr);
  kinds.erase(std::unique(kinds.begin(), kinds.end()), kinds.end());
  using enum Event::Kind;
  EXPECT_THAT(kinds, ElementsAre(kGrow, kAllocate, kUse, kFree, kRelease, kOutOfMemory));
}

TEST_F(AnyDeviceBlocksTest, RegistrationMayOutlivePool) {
  auto other = std::make_unique<Pool>(Device(0));
  const auto captured = std::make_shared<int>();
  Registration callback = other->OnPressure([captured](std::size_t) {});
  Registration attachment = other->Attach(CreateUnattachedStream());
  other.reset();
  EXPECT_EQ(captured.use_count(), 1);
}

}  // namespace
}  // namespace millpond::test
