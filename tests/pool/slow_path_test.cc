// The stages that run after a cache miss, and the error when all of them fail.
#include <random>
#include <span>

#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceSlowPathTest = AnyDevice;
using SlowPathTest = Emulated;

using ::testing::Not;

TEST_F(AnyDeviceSlowPathTest, DefragmentationKeepsAllocatedDataAndReusesItsMapping) {
  UpdateOptions("limit=1GiB");
  CUstream stream = CreateAttachedStream();
  const std::vector<Block> allocated = FragmentPool(8, 64 * kMiB, stream);
  const auto run_step = [&] {
    const Block remapped = AllocateBlock(512 * kMiB, stream);
    testbed().StallStream(stream);
    FreeBlock(remapped, stream);
    FreeBlock(AllocateBlock(64 * kMiB, stream), stream);
  };
  run_step();
  const Statistics after_first_step = statistics();
  EXPECT_EQ(after_first_step.count(SlowPathStage::kDefragment), 1);
  for (int i = 0; i < 5; ++i) run_step();
  EXPECT_EQ(statistics().memory_calls, after_first_step.memory_calls);
  EXPECT_EQ(statistics().host_waits, 0);
  for (const Block& block : allocated) FreeBlock(block, stream);
}

TEST_F(SlowPathTest, FullPoolRemapsWithoutRateLimitAndEvictsCompletedAliasMappings) {
  Start({.lag = 1'000'000}, {.limit = 128 * kMiB});
  CUstream stream = CreateAttachedStream();
  std::vector<Block> blocks(64);
  for (Block& block : blocks) block = AllocateBlock(2 * kMiB, stream);
  std::mt19937 random(1);
  const auto remap_random_blocks = [&] {
    std::ranges::shuffle(blocks, random);
    const std::span freed_blocks(blocks.data(), 16);
    for (const Block& block : freed_blocks) FreeBlock(block, stream);
    FreeBlock(AllocateBlock(32 * kMiB, stream), stream);
    for (Block& block : freed_blocks) block = AllocateBlock(2 * kMiB, stream);
  };
  // Exceeds the token bucket that limits remaps while the pool can grow.
  for (int i = 0; i < 1200; ++i) remap_random_blocks();
  EXPECT_EQ(statistics().count(SlowPathStage::kDefragment), 1200);
  EXPECT_EQ(statistics().count(SlowPathStage::kRelease), 0);
  const std::size_t address_bytes = statistics().reserved_address_bytes;
  testbed().Synchronize();
  pool().AwaitDevice();
  for (int i = 0; i < 10; ++i) remap_random_blocks();
  EXPECT_LT(statistics().reserved_address_bytes, address_bytes - 4 * kGiB);
}

TEST_F(AnyDeviceSlowPathTest, SmallAndLargeBlocksShareOneLimit) {
  UpdateOptions("limit=64MiB");
  for (int round = 0; round < 2; ++round) {
    std::vector<Block> small(128);
    for (Block& block : small) block = AllocateBlock(512 * kKiB, nullptr);
    for (const Block& block : small) FreeBlock(block, nullptr);
    FreeBlock(AllocateBlock(64 * kMiB, nullptr), nullptr);
  }
  EXPECT_EQ(statistics().peak_held_bytes, 64 * kMiB);
}

TEST_F(SlowPathTest, LargeRequestReusesMemoryOfFreedSmallBlocks) {
  Start({});
  std::vector<Block> small(4096);
  for (Block& block : small) block = AllocateBlock(512 * kKiB, nullptr);
  for (const Block& block : small) FreeBlock(block, nullptr);
  AllocateBlock(2 * kGiB, nullptr);
  EXPECT_LT(statistics().held_bytes, 2 * kGiB + 128 * kMiB);
}

TEST_F(SlowPathTest, CacheOfAnotherPoolIsReleased) {
  Start({.capacity = 4 * kGiB});
  Pool other(Device(0));
  { const Buffer cached(other, 3 * kGiB, Stream::Legacy()); }
  AllocateBlock(2 * kGiB, CreateUnattachedStream());
  EXPECT_GE(statistics().count(SlowPathStage::kRelease), 1);
  EXPECT_GT(other.statistics().held_bytes, kGiB);
}

TEST_F(AnyDeviceSlowPathTest, PressureCallbacksRunInOrderUntilRequestFits) {
  UpdateOptions("limit=256MiB");
  const Block evictable_block = AllocateBlock(256 * kMiB, nullptr);
  std::vector<std::size_t> requested_sizes;
  const Registration ineffective_callback =
      pool().OnPressure([&](std::size_t bytes) { requested_sizes.push_back(bytes); });
  const Registration freeing_callback =
      pool().OnPressure([&](std::size_t) { FreeBlock(evictable_block, nullptr); });
  const Registration unexpected_callback = pool().OnPressure([](std::size_t) { ADD_FAILURE(); });
  AllocateBlock(100 * kMiB, nullptr);
  EXPECT_THAT(requested_sizes, ElementsAre(100 * kMiB));
  EXPECT_EQ(statistics().count(SlowPathStage::kPressureCallback), 2);
}

TEST_F(SlowPathTest, PressureCallbackRepeatsWhileItFreesMemory) {
  Start({.capacity = 4 * kGiB});
  std::vector<Block> evictable(64);
  for (Block& block : evictable) block = AllocateBlock(64 * kMiB, nullptr);
  const Registration evicting_callback = pool().OnPressure([&](std::size_t) {
    FreeBlock(evictable.back(), nullptr);
    evictable.pop_back();
  });
  pool().MakeRoom(512 * kMiB);
  EXPECT_EQ(evictable.size(), 56);
  AllocateBlock(kGiB, nullptr);
  EXPECT_GE(evictable.size(), 47);
}

TEST_F(AnyDeviceSlowPathTest, PressureCallbackMayAllocateThrowAndUnregisterItself) {
  UpdateOptions("limit=64MiB");
  AllocateBlock(64 * kMiB, nullptr);
  int call_count = 0;
  Registration registration;
  registration = pool().OnPressure([&](std::size_t) {
    ++call_count;
    ExpectOutOfMemory(kMiB, nullptr);
    registration.Reset();
    throw std::domain_error("from the callback");
  });
  EXPECT_THROW(AllocateBlock(kMiB, nullptr), std::domain_error);
  ExpectOutOfMemory(kMiB, nullptr);
  EXPECT_EQ(call_count, 1);
}

TEST_F(SlowPathTest, GrowthIntoHeadroomRunsNoCallbackAndDoesNotSynchronize) {
  Start({.capacity = 64 * kGiB});
  Libraries libraries(pool());
  (void)libraries.Cublas(Stream::Legacy());
  int callback_count = 0;
  const Registration callback = pool().OnPressure([&](std::size_t) { ++callback_count; });
  AllocateBlock(63 * kGiB, nullptr);
  for (int i = 0; i < 100; ++i) AllocateBlock(4 * kMiB, nullptr);
  EXPECT_EQ(callback_count, 0);
  EXPECT_EQ(counts().host_syncs, 0);
  EXPECT_EQ(libraries.statistics().cublas_handles, 1);
  ExpectOutOfMemory(kGiB, nullptr);
  EXPECT_GT(callback_count, 0);
}

TEST_F(SlowPathTest, LimitBelowTheRoundedRequestIsReportedAsTheCause) {
  Start({}, {.limit = 5 * kMiB});
  EXPECT_THAT(ExpectOutOfMemory(5 * kMiB, nullptr).what(), HasSubstr("[millpond:cap-too-low]"));
}

TEST_F(SlowPathTest, FailureListsOnlyStagesThatRan) {
  using enum SlowPathStage;
  Start({.capacity = 4 * kGiB}, {.limit = 64 * kMiB});
  AllocateBlock(64 * kMiB, nullptr);
  EXPECT_THAT(ExpectOutOfMemory(32 * kMiB, nullptr).shortage().tried,
              ElementsAre(kReuseFinished, kGrow));
  Start({.capacity = 4 * kGiB}, {.debug = true});
  AllocateBlock(3 * kGiB, nullptr);
  EXPECT_THAT(ExpectOutOfMemory(2 * kGiB, nullptr).shortage().tried,
              ElementsAre(kGrow, kSpendHeadroom));
}

TEST_F(SlowPathTest, MakeRoomReleasesOnlyWhatIsNeeded) {
  Start({.capacity = 8 * kGiB});
  const Block evictable_block = AllocateBlock(2 * kGiB, nullptr);
  FreeBlock(AllocateBlock(5 * kGiB, nullptr), nullptr);
  pool().MakeRoom(3 * kGiB);
  EXPECT_LE(usage().held_bytes, 5 * kGiB);
  EXPECT_GT(usage().held_bytes, 5 * kGiB - 64 * kMiB);
  EXPECT_THAT([&] { pool().MakeRoom(7 * kGiB); }, ThrowsError(ErrorCode::kOutOfMemory, "7.00 GiB"));
  const Registration freeing_callback =
      pool().OnPressure([&](std::size_t) { FreeBlock(evictable_block, nullptr); });
  pool().MakeRoom(7 * kGiB);
  EXPECT_LE(usage().held_bytes, kGiB);
}

TEST_F(SlowPathTest, UnsatisfiableRequestDoesNotReleaseOrSynchronize) {
  Start({.capacity = 8 * kGiB});
  AllocateBlock(4 * kGiB, nullptr);
  FreeBlock(AllocateBlock(2 * kGiB, nullptr), nullptr);
  const emulator::Counts before = counts();
  ExpectOutOfMemory(5 * kGiB, nullptr);
  EXPECT_EQ(counts().memory_calls, before.memory_calls);
  EXPECT_EQ(counts().host_syncs, 0);
}

TEST_F(SlowPathTest, OutOfMemoryMessageHasUsageCauseAndAdvice) {
  Start({.capacity = 16 * kGiB, .context_bytes = 512 * kMiB});
  machine().SetOtherProcessBytes(0, 10 * kGiB);
  AllocateBlock(3 * kGiB, nullptr);
  FreeBlock(AllocateBlock(kGiB, nullptr), nullptr);
  EXPECT_STREQ(
      ExpectOutOfMemory(4 * kGiB, nullptr).what(),
      "Out of memory on GPU 0: requested 4.00 GiB.\n"
      "  Pool:   3.00 GiB allocated in 1 block, 1.00 GiB cached, 0 B pending, 4.00 GiB reserved.\n"
      "  Device: 16.00 GiB total, 1.50 GiB free, 512.00 MiB in this process's context and "
      "libraries, 10.00 GiB used by other processes.\n"
      "  Bound:  device memory.\n"
      "  Tried:  reuse completed blocks, grow, defragment, grow into headroom.\n"
      "  Cause:  [millpond:others-hold-memory] Other processes, such as an idle notebook, are "
      "using the device memory.\n"
      "  Advice: List the processes with nvidia-smi, then stop them or limit their memory. "
      "Otherwise: "
      "Allocated memory must shrink by at least 1.50 GiB. Use a smaller batch or model, or free "
      "allocations that are no longer needed. The option host_overflow=4096MiB or more would have "
      "served this request from slower host memory.\n"
      "  Blocks: largest first, 3.00 GiB.\n"
      "  Need:   The shortfall is a lower bound: later requests may need more. To measure the "
      "job's peak on an emulated device, run: millpond fit -- COMMAND\n"
      "  Report: To list every block, set the option oom_snapshot=oom.json and run: millpond "
      "report oom.json -o page.html");
  EXPECT_EQ(statistics().failures, 1);
}

TEST_F(SlowPathTest, StickyErrorThrowsDeviceFaultAndReleasesNothing) {
  Start({.capacity = 4 * kGiB});
  FreeBlock(AllocateBlock(3 * kGiB, nullptr), nullptr);
  const Registration callback = pool().OnPressure([](std::size_t) { ADD_FAILURE(); });
  machine().RaiseStickyError(0, CUDA_ERROR_ASSERT);
  const auto is_diagnosed = AllOf(ThrowsError(ErrorCode::kDeviceFault, "Memory is not the cause"),
                                  ThrowsError(ErrorCode::kDeviceFault, "CUDA_ERROR_ASSERT"));
  EXPECT_THAT([&] { AllocateBlock(8 * kGiB, nullptr); }, is_diagnosed);
  EXPECT_THAT([&] { pool().MakeRoom(2 * kGiB); }, is_diagnosed);
  EXPECT_EQ(usage().held_bytes, 3 * kGiB);
  machine().RaiseStickyError(0, CUDA_SUCCESS);
}

TEST_F(SlowPathTest, FreeSegmentsAreReleasedForLargerSegment) {
  Start({.capacity = 4 * kGiB, .virtual_memory = emulator::VirtualMemory::kUnsupported});
  const std::vector<Block> allocated = FragmentPool(4, 512 * kMiB, nullptr);
  AllocateBlock(2 * kGiB, nullptr);
  const OutOfMemory error = ExpectOutOfMemory(kGiB, nullptr);
  EXPECT_THAT(error.what(), AllOf(HasSubstr("reserved in segments"), Not(HasSubstr("defragment"))));
}

}  // namespace
}  // namespace millpond::test
