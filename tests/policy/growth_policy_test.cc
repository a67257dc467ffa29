#include "allocator/policy/growth_policy.h"

#include <gtest/gtest.h>

namespace millpond::internal {
namespace {

constexpr std::size_t kGranularity = 2 * kMiB;

std::size_t GetPageSize(std::size_t request_bytes, std::size_t peak_bytes,
                        std::size_t available_bytes, bool are_streams_competing = false) {
  return GrowthPolicy::GetPageSize({request_bytes, peak_bytes, 80 * kGiB - available_bytes,
                                    available_bytes, are_streams_competing},
                                   kGranularity);
}

TEST(GrowthPolicyTest, TargetHasMoreSlackWhenPeakNearlyFillsCapacity) {
  EXPECT_EQ(GrowthPolicy::GetTargetBytes(8 * kGiB, 80 * kGiB), 8 * kGiB + 88 * kMiB);
  EXPECT_EQ(GrowthPolicy::GetTargetBytes(8 * kGiB, 9 * kGiB), 8 * kGiB + 176 * kMiB);
}

TEST(GrowthPolicyTest, PageSizeGrowsWithPeakAndRequest) {
  EXPECT_EQ(GetPageSize(kMiB, kGiB, 79 * kGiB), 16 * kMiB);
  EXPECT_EQ(GetPageSize(kMiB, 8 * kGiB, 72 * kGiB), 32 * kMiB);
  EXPECT_EQ(GetPageSize(kMiB, 40 * kGiB, 40 * kGiB), 80 * kMiB);
  EXPECT_EQ(GetPageSize(20 * kGiB, 40 * kGiB, 40 * kGiB), 116 * kMiB);
  EXPECT_EQ(GrowthPolicy::GetPageSize({kTiB, kTiB, 0, 2 * kTiB}, kGranularity), 128 * kMiB);
}

TEST(GrowthPolicyTest, PageSizeShrinksWithCompetitionAndLowMemory) {
  EXPECT_EQ(GetPageSize(kMiB, 8 * kGiB, 72 * kGiB, /*are_streams_competing=*/true), 20 * kMiB);
  EXPECT_LT(GetPageSize(kMiB, 76 * kGiB, 4 * kGiB), 40 * kMiB);
  EXPECT_EQ(GetPageSize(kMiB, 80 * kGiB, 0), kGranularity);
}

TEST(GrowthPolicyTest, FreeRunsCanPinAboutOnePercentOfAFullDevice) {
  GrowthInputs inputs{kMiB, 64 * kGiB, 64 * kGiB, 16 * kGiB};
  inputs.free_run_sizes.assign(128, 2 * kMiB);
  EXPECT_EQ(GrowthPolicy::GetPageSize(inputs, kGranularity), 80 * kMiB);
  inputs.free_run_sizes.insert(inputs.free_run_sizes.end(), 96, kGiB);
  EXPECT_EQ(GrowthPolicy::GetPageSize(inputs, kGranularity), 8 * kMiB);
  EXPECT_EQ(GrowthPolicy::GetOversizedPageSize(inputs), 160 * kMiB);
  EXPECT_EQ(GrowthPolicy::GetOversizedPageSize(
                {kMiB, 100 * kGiB, 100 * kGiB, 0, false, 0, std::vector(128, kGiB)}),
            32 * kMiB);
  inputs.peak_bytes = 16 * kGiB;
  EXPECT_EQ(GrowthPolicy::GetPageSize(inputs, kGranularity), 40 * kMiB);
}

TEST(GrowthPolicyTest, MinGrowthAppliesToRepeatedSmallRequestsAndRisesWithFreeBlocks) {
  GrowthPolicy policy;
  GrowthInputs inputs{8 * kMiB, kGiB, kGiB, 79 * kGiB};
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 0);
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 0);
  inputs.request_bytes = 2 * kMiB;
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 0);
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 16 * kMiB);
  inputs.free_block_count = 4096;
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 64 * kMiB);
  inputs.available_bytes = 64 * kMiB;
  EXPECT_EQ(policy.ChooseMinGrowthBytes(inputs), 4 * kMiB);
}

TEST(GrowthPolicyTest, OnlyABlockThatEndsInsideALargePageGetsABoundaryPage) {
  const auto split = [](std::size_t bytes, bool has_remainder) {
    return GrowthPolicy::SplitIntoPages(bytes, 32 * kMiB, has_remainder, kGranularity);
  };
  EXPECT_EQ(split(50 * kMiB, false), (std::vector{26 * kMiB, 24 * kMiB}));
  EXPECT_EQ(split(50 * kMiB, true), (std::vector{24 * kMiB, 24 * kMiB, 2 * kMiB}));
  EXPECT_EQ(split(10 * kMiB, true), (std::vector{10 * kMiB}));
}

TEST(GrowthPolicyTest, PageReplacementIsRateLimited) {
  GrowthPolicy policy;
  EXPECT_TRUE(policy.TakeReplacementToken(1000));
  EXPECT_FALSE(policy.TakeReplacementToken(1016));
  EXPECT_TRUE(policy.TakeReplacementToken(1032));
}

TEST(GrowthPolicyTest, WaitTokensRunOutAndRefillWithAllocations) {
  GrowthPolicy policy;
  policy.RecordWaits(191, 0);
  EXPECT_TRUE(policy.CanWait(0));
  policy.RecordWaits(1, 0);
  EXPECT_FALSE(policy.CanWait(255));
  EXPECT_TRUE(policy.CanWait(256));
}

TEST(GrowthPolicyTest, WaitBehindLongQueueCostsMoreTokens) {
  GrowthPolicy policy;
  policy.RecordWaits(2, 96 * 32);
  EXPECT_FALSE(policy.CanWait(0));
}

TEST(GrowthPolicyTest, GrowthRefillsRemapTokensAndDebtIsBounded) {
  GrowthPolicy policy;
  policy.RecordRemap(1'000'000);
  policy.RecordGrowth(4096);
  EXPECT_FALSE(policy.CanRemap(0));
  policy.RecordGrowth(1);
  EXPECT_TRUE(policy.CanRemap(0));
}

}  // namespace
}  // namespace millpond::internal
