#include <gtest/gtest.h>

#include "bench/generated/capacity_loss.h"
#include "bench/generated/families.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

bool CompletesWithinTarget(const Load& load) {
  const Trace trace = ConvertToTrace(load);
  Setup setup;
  setup.capacity =
      Replay(trace, MakeUncheckedSetup("cuda-malloc")).peak_held_bytes * 102 / 100 + 64 * kMiB;
  const RunResult result = Replay(trace, setup);
  EXPECT_EQ(result.violations.count, 0);
  return !result.failure;
}

TEST(GeneratedLoadTest, SeedDeterminesTheLoad) {
  for (std::uint64_t seed = 0; seed < GetFamilies().size(); ++seed) {
    const std::size_t peak_bytes = ConvertToTrace(GenerateLoad(seed)).peak_live_bytes;
    EXPECT_EQ(ConvertToTrace(GenerateLoad(seed)).peak_live_bytes, peak_bytes);
    EXPECT_NE(ConvertToTrace(GenerateLoad(seed + GetFamilies().size())).peak_live_bytes,
              peak_bytes);
  }
}

// With fixed page sizes and placement at the start of a free block, these need 1.03 to 1.68 times.
TEST(GeneratedLoadTest, NeedsAtMostTwoPercentMoreThanCudaMalloc) {
  for (const std::uint64_t seed : {9, 22, 41, 54, 66, 78, 84, 91, 96, 108}) {
    EXPECT_TRUE(CompletesWithinTarget(GenerateLoad(seed))) << seed;
  }
}

TEST(GeneratedLoadTest, SearchRaisesTheLoss) {
  Random random(1);
  const Load load = GenerateLoad(1);
  EXPECT_GT(MeasureCapacityLoss(ConvertToTrace(MaximizeCapacityLoss(load, random, 12))).ratio(),
            MeasureCapacityLoss(ConvertToTrace(load)).ratio());
}

}  // namespace
}  // namespace millpond::bench
