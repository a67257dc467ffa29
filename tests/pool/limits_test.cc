#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceLimitsTest = AnyDevice;
using LimitsTest = Emulated;

TEST(OptionParsingTest, AcceptsUnitsWhitespaceAndAnyCase) {
  EXPECT_EQ(Options().With(" Limit = 1.5 GiB, fraction=0.5,max_growth=2MB,preallocate=4096,"
                           "headroom=0,debug,"),
            (Options{1536 * kMiB, 0.5, 2'000'000, 4096, 0, true}));
  EXPECT_EQ(Options{.limit = 1}.With("limit=default"), Options());
}

TEST(OptionParsingTest, InvalidOptionErrorNamesCause) {
  for (const auto& [text, expected_message] :
       {std::pair("limt=1GiB", "The options are"),
        {"limit=8G", "not a size"},
        {"limit=-1", "not a size"},
        {"limit=0.5", "not a size"},
        {"limit", "not a size"},
        {"limit=1,5GiB", "5GiB"},
        {"limit=99999TiB", "too large"},
        {"fraction=0", "above 0"},
        {"fraction=nan", "above 0"},
        {"fraction=50%", "such as 0.5"},
        {"debug=maybe", "true or false"},
        {"limit=1MiB,preallocate=2MiB", "above the limit"}}) {
    const char* invalid_text = text;
    EXPECT_THAT([&] { Options().With(invalid_text); },
                ThrowsError(ErrorCode::kInvalidArgument, expected_message))
        << invalid_text;
  }
}

TEST(OptionParsingTest, RejectsControlCharactersAndOverlongPath) {
  const auto expect_rejected = [](const std::string& text, const char* expected_message) {
    EXPECT_THAT([&] { Options().With(text); },
                ThrowsError(ErrorCode::kInvalidArgument, expected_message));
  };
  expect_rejected("limit=\x1b[2J", "'\\x1b[2J' is not a size");
  expect_rejected(std::string("oom_snapshot=a\0b", 16), "NUL");
  expect_rejected("oom_snapshot=" + std::string(4096, 'a'), "maximum of 4095 bytes");
}

TEST(OptionParsingTest, ReadsEnvironmentVariable) {
  setenv("MILLPOND_OPTIONS", "limit=1GiB", 1);
  EXPECT_EQ(Options::FromEnvironment().limit, kGiB);
  setenv("MILLPOND_OPTIONS", "limit=x", 1);
  EXPECT_THAT(Options::FromEnvironment,
              ThrowsError(ErrorCode::kInvalidArgument, "MILLPOND_OPTIONS"));
  unsetenv("MILLPOND_OPTIONS");
}

TEST_F(AnyDeviceLimitsTest, LimitIsFullyUsableAndNeverExceeded) {
  UpdateOptions("limit=256MiB");
  for (int i = 0; i < 16; ++i) AllocateBlock(16 * kMiB, nullptr);
  const OutOfMemory error = ExpectOutOfMemory(1, nullptr);
  EXPECT_EQ(error.shortage().bound, Bound::kLimit);
  EXPECT_THAT(error.what(), AllOf(HasSubstr("limit option, 256.00 MiB"), HasSubstr("Raise")));
  EXPECT_EQ(statistics().peak_held_bytes, 256 * kMiB);
  UpdateOptions("limit=258MiB");
  AllocateBlock(1, nullptr);
}

TEST_F(AnyDeviceLimitsTest, LoweredLimitShrinksPoolAsBlocksAreFreed) {
  const Block first = AllocateBlock(256 * kMiB, nullptr);
  const Block second = AllocateBlock(256 * kMiB, nullptr);
  FreeBlock(AllocateBlock(512 * kMiB, nullptr), nullptr);
  UpdateOptions("limit=300MiB");
  EXPECT_EQ(statistics().held_bytes, 512 * kMiB);
  EXPECT_EQ(ExpectOutOfMemory(kMiB, nullptr).shortage().bound, Bound::kLimit);
  FreeBlock(second, nullptr);
  testbed().Synchronize();
  FreeBlock(AllocateBlock(kMiB, nullptr), nullptr);
  EXPECT_LE(statistics().held_bytes, 300 * kMiB);
  FreeBlock(first, nullptr);
}

TEST_F(AnyDeviceLimitsTest, MaxGrowthBoundsBytesReservedBeyondRequest) {
  for (int i = 0; i < 2; ++i) AllocateBlock(3 * kMiB, nullptr);
  EXPECT_GT(statistics().cached_bytes, 6 * kMiB);
  Start({}, {.max_growth = 4 * kMiB});
  for (int i = 0; i < 100; ++i) {
    AllocateBlock(3 * kMiB, nullptr);
    ASSERT_LT(statistics().cached_bytes, 6 * kMiB);
  }
}

TEST_F(AnyDeviceLimitsTest, PreallocatedMemoryNeedsNoMemoryCall) {
  Start({}, {.preallocate = kGiB});
  const Statistics before = statistics();
  EXPECT_EQ(before.held_bytes, kGiB);
  for (const std::size_t bytes : {kKiB, 500 * kMiB, 400 * kMiB})
    AllocateBlock(bytes, CreateUnattachedStream());
  EXPECT_EQ(statistics().memory_calls, before.memory_calls);
}

TEST_F(LimitsTest, PreallocationAboveCapacityFailsAndReservesNothing) {
  Start({.capacity = kGiB});
  EXPECT_THAT([] { Pool(Device(0), {.preallocate = 2 * kGiB}); },
              ThrowsError(ErrorCode::kOutOfMemory));
  EXPECT_THAT([&] { UpdateOptions("preallocate=2GiB"); }, ThrowsError(ErrorCode::kOutOfMemory));
  EXPECT_EQ(usage().held_bytes, 0);
}

TEST_F(LimitsTest, HeadroomIsUsedOnlyWhenRequestWouldFail) {
  Start({.capacity = 4 * kGiB}, {.headroom = kGiB});
  FragmentPool(12, 128 * kMiB, nullptr);
  AllocateBlock(1536 * kMiB, nullptr);
  EXPECT_LE(usage().peak_held_bytes, 3 * kGiB);
  EXPECT_EQ(statistics().count(SlowPathStage::kSpendHeadroom), 0);
  const auto run_step = [&] { FreeBlock(AllocateBlock(kGiB, nullptr), nullptr); };
  run_step();
  EXPECT_EQ(statistics().count(SlowPathStage::kSpendHeadroom), 1);
  const std::uint64_t memory_call_count = counts().memory_calls;
  for (int i = 0; i < 10; ++i) run_step();
  EXPECT_EQ(counts().memory_calls, memory_call_count);
}

TEST_F(LimitsTest, FractionCountsEveryPool) {
  Start({.capacity = 4 * kGiB, .reports_processes = false}, {.fraction = 0.5});
  Pool other(Device(0));
  const Buffer other_buffer(other, kGiB, Stream::Legacy());
  AllocateBlock(kGiB, nullptr);
  const OutOfMemory error = ExpectOutOfMemory(kMiB, nullptr);
  EXPECT_EQ(error.shortage().bound, Bound::kFraction);
  EXPECT_THAT(error.what(), AllOf(HasSubstr("1.00 GiB in other pools"), HasSubstr("NVML cannot")));
}

TEST_F(LimitsTest, FractionAllowsGrowthAfterAnotherPoolIsDestroyed) {
  Start({});
  AllocateBlock(5 * kGiB, nullptr);
  {
    Pool other(Device(0));
    const Buffer other_buffer(other, 20 * kGiB, Stream::Legacy());
    UpdateOptions("fraction=0.28");
    ExpectOutOfMemory(4 * kMiB, nullptr);
  }
  EXPECT_NO_THROW(AllocateBlock(10 * kGiB, nullptr));
}

TEST_F(AnyDeviceLimitsTest, TrimHonorsKeepBytesAndDoesNotSynchronize) {
  CUstream stream = CreateAttachedStream();
  const Block block = AllocateBlock(kGiB, stream);
  testbed().StallStream(stream);
  FreeBlock(block, stream);
  EXPECT_EQ(pool().Trim(), 0);
  testbed().Synchronize();
  EXPECT_GE(pool().Trim(512 * kMiB), 512 * kMiB);
  EXPECT_GT(statistics().held_bytes, 448 * kMiB);
  EXPECT_EQ(statistics().host_waits, 0);
  pool().EmptyCache();
  EXPECT_EQ(statistics().held_bytes, 0);
  EXPECT_EQ(statistics().reserved_address_bytes, 0);
}

TEST_F(LimitsTest, DebugModeMakesOneExactAllocationPerBlock) {
  Start({}, {.debug = true});
  const Block block = AllocateBlock(1000, nullptr);
  const Block other = AllocateBlock(1000, nullptr);
  EXPECT_EQ(counts().memory_calls, 2);
  machine().Launch(nullptr, {AddressOf(block.pointer), 1001});
  EXPECT_EQ(machine().TakeViolations().size(), 1);
  EXPECT_THAT([&] { UpdateOptions("debug=false"); },
              ThrowsError(ErrorCode::kInvalidArgument, "debug"));
  FreeBlock(block, nullptr);
  FreeBlock(other, nullptr);
  EXPECT_EQ(usage().held_bytes, 0);
}

}  // namespace
}  // namespace millpond::test
