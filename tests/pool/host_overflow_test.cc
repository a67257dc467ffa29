#include "tests/support/capture.h"
#include "tests/support/contents.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceOverflowTest = AnyDevice;
using OverflowTest = Emulated;
using ::testing::Not;

bool IsOnHost(Pool& pool, const void* pointer) {
  return pool.Find(pointer).value().location == BlockLocation::kHost;
}

TEST_F(AnyDeviceOverflowTest, ServesRequestsBeyondTheLimitAndWarnsOnce) {
  UpdateOptions("limit=32MiB,host_overflow=16MiB");
  CUstream stream = CreateAttachedStream();
  const Block on_device = AllocateBlock(32 * kMiB, stream);
  ::testing::internal::CaptureStderr();
  const Block large = AllocateBlock(10 * kMiB, stream);
  std::vector<FilledBlock> small_blocks;
  small_blocks.reserve(100);
  for (int i = 0; i < 100; ++i) small_blocks.emplace_back(pool(), kKiB);
  const std::string warning = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(warning, HasSubstr("host_overflow"));
  EXPECT_EQ(std::ranges::count(warning, '\n'), 1);

  EXPECT_TRUE(IsOnHost(pool(), large.pointer) && !IsOnHost(pool(), on_device.pointer));
  for (const FilledBlock& block : small_blocks) EXPECT_TRUE(block.IsIntact());
  const Statistics peak = statistics();
  EXPECT_EQ(peak.overflow_bytes, 12 * kMiB);
  EXPECT_EQ(peak.overflow_allocations, 101);
  EXPECT_EQ(peak.peak_held_bytes, 32 * kMiB);
  EXPECT_EQ(peak.peak_live_bytes, 32 * kMiB);
  EXPECT_EQ(peak.failures + peak.cached_bytes, 0);
  EXPECT_THAT(ExpectOutOfMemory(8 * kMiB, stream).what(), HasSubstr("host_overflow=20MiB"));
  EXPECT_THAT([&] { pool().Export(large.pointer); },
              ThrowsError(ErrorCode::kInvalidArgument, "host memory"));

  FreeBlock(large, stream);
  for (const FilledBlock& block : small_blocks) pool().Free(block.pointer(), nullptr);
  EXPECT_EQ(statistics().live_bytes, 32 * kMiB);
  pool().EmptyCache();
  EXPECT_EQ(statistics().overflow_bytes, 0);
  EXPECT_EQ(statistics().peak_overflow_bytes, 12 * kMiB);
}

TEST_F(AnyDeviceOverflowTest, OptionalRequestsCapturesAndFreeMemoryNeverUseIt) {
  UpdateOptions("limit=8MiB,host_overflow=64MiB");
  CUstream stream = CreateUnattachedStream();
  AllocateBlock(8 * kMiB, stream);
  FreeBlock(AllocateBlock(8 * kMiB, stream), stream);
  testbed().Synchronize();
  EXPECT_EQ(pool().TryAllocate(4 * kMiB, stream), nullptr);
  EXPECT_EQ(pool().ReadObtainableBytes() + statistics().cached_bytes, 0);
  EXPECT_THROW(static_cast<void>(PrivatePool(pool()).Allocate(kMiB, stream)), OutOfMemory);
  EXPECT_THROW(static_cast<void>(pool().AllocateShareable(kMiB, stream, Sharing::kIpc)),
               OutOfMemory);
  Capture graph(stream);
  EXPECT_THAT(ExpectOutOfMemory(4 * kMiB, stream).what(), Not(HasSubstr("host_overflow")));
  graph.End();
  EXPECT_EQ(statistics().overflow_allocations, 1);
}

TEST_F(AnyDeviceOverflowTest, SuspendLeavesHostBlocksIntact) {
  UpdateOptions("limit=4MiB,host_overflow=4MiB");
  const FilledBlock on_device(pool(), 4 * kMiB);
  const FilledBlock on_host(pool(), 4 * kMiB);
  EXPECT_EQ(pool().Suspend().copied_bytes, 4 * kMiB);
  pool().Resume();
  EXPECT_TRUE(on_device.IsIntact() && on_host.IsIntact());
  EXPECT_EQ(statistics().live_bytes, 4 * kMiB);
}

TEST_F(OverflowTest, JobLargerThanTheDeviceCompletesAndLaterStepsStayOnTheDevice) {
  Start({.capacity = 40 * kMiB}, {.idle_seconds = 0, .host_overflow = 16 * kMiB});
  const auto run_step = [&](int block_count) {
    std::vector<FilledBlock> blocks;
    blocks.reserve(block_count);
    for (int i = 0; i < block_count; ++i) blocks.emplace_back(pool(), 4 * kMiB);
    for (const FilledBlock& block : blocks) {
      EXPECT_TRUE(block.IsIntact());
      pool().Free(block.pointer(), nullptr);
    }
  };
  run_step(13);
  EXPECT_EQ(statistics().overflow_allocations, 3);
  const std::uint64_t miss_count = statistics().misses;
  run_step(10);
  EXPECT_EQ(statistics().overflow_allocations, 3);
  EXPECT_EQ(statistics().misses, miss_count);
  for (int attempt = 0; attempt < 1000 && usage().pinned_bytes > 0; ++attempt) {
    testbed().Synchronize();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_EQ(usage().pinned_bytes, 0);
  EXPECT_EQ(usage().held_bytes, 40 * kMiB);
}

TEST_F(OverflowTest, RunsOnlyAfterEveryOtherStage) {
  Start({.capacity = 64 * kMiB, .lag = 1'000'000}, {.fraction = 0.5, .host_overflow = kGiB});
  CUstream stream = CreateAttachedStream();
  std::optional<Block> evictable = AllocateBlock(32 * kMiB, stream);
  FreeBlock(AllocateBlock(100 * kMiB, stream), stream);
  const Registration callback = pool().OnPressure([&](std::size_t /*bytes*/) {
    if (evictable) FreeBlock(*std::exchange(evictable, std::nullopt), stream);
  });
  EXPECT_FALSE(IsOnHost(pool(), AllocateBlock(32 * kMiB, CreateAttachedStream()).pointer));
  // The free host pages are still in use by the first stream.
  EXPECT_TRUE(IsOnHost(pool(), AllocateBlock(90 * kMiB, CreateAttachedStream()).pointer));
  EXPECT_EQ(statistics().peak_overflow_bytes, 100 * kMiB);
}

TEST_F(OverflowTest, FreeHostPagesAreReleasedForALargerRequest) {
  Start({.lag = 1'000'000, .mapping_blocks = true}, {.limit = 0, .host_overflow = 64 * kMiB});
  for (const Block& block : FragmentPool(2, 16 * kMiB, nullptr))
    testbed().ReadBlock(block, nullptr);
  AllocateBlock(32 * kMiB, nullptr);
  EXPECT_EQ(statistics().peak_overflow_bytes, 64 * kMiB);
}

TEST_F(OverflowTest, MessageNamesTheOptionOnlyIfItWouldHelp) {
  Start({.capacity = 64 * kMiB});
  EXPECT_THAT(ExpectOutOfMemory(99 * kMiB, nullptr).what(), HasSubstr("host_overflow=100MiB"));
  EXPECT_THAT(ExpectOutOfMemory(kLargestRequest, nullptr).what(), Not(HasSubstr("host_overflow")));

  Start({.capacity = 64 * kMiB, .pinned_capacity = 8 * kMiB}, {.host_overflow = kGiB});
  EXPECT_THAT(ExpectOutOfMemory(99 * kMiB, nullptr).what(), Not(HasSubstr("host_overflow")));
  EXPECT_EQ(usage().pinned_bytes, 0);

  Start({.capacity = 64 * kMiB, .supports_host_pages = false});
  EXPECT_THAT(ExpectOutOfMemory(99 * kMiB, nullptr).what(), Not(HasSubstr("host_overflow")));
  EXPECT_THAT([&] { UpdateOptions("host_overflow=1GiB"); },
              ThrowsError(ErrorCode::kInvalidArgument, "host-backed pages"));
  EXPECT_EQ(pool().options().host_overflow, 0);
}

}  // namespace
}  // namespace millpond::test
