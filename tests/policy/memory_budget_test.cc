#include "allocator/policy/memory_budget.h"

#include <gtest/gtest.h>

#include "millpond/size.h"

namespace millpond::internal {
namespace {

// 16 GiB, of which this pool has 2, another pool 1, and the context and other processes 5.
constexpr BudgetInputs kSharedDevice{.device_total_bytes = 16 * kGiB,
                                     .device_free_bytes = 8 * kGiB,
                                     .pool_bytes = 2 * kGiB,
                                     .all_pools_bytes = 3 * kGiB};

TEST(MemoryBudgetTest, QuotaLimitCountsPoolsAndLibrariesAndFractionAlsoTheContext) {
  BudgetInputs inputs = kSharedDevice;
  inputs.process_bytes = 5 * kGiB;
  inputs.context_bytes = kGiB;
  inputs.quota = {.limit = 6 * kGiB};
  const MemoryBudget budget = MemoryBudget::Compute(inputs, {.limit = 10 * kGiB});
  EXPECT_EQ(budget.available_to_pool, 2 * kGiB);
  EXPECT_EQ(budget.available_to_process, 2 * kGiB);
  EXPECT_EQ(budget.max_reserved_bytes, 4 * kGiB);
  inputs.quota.fraction = 6.0 / 16;
  EXPECT_EQ(MemoryBudget::Compute(inputs, {}).available_to_pool, kGiB);
  inputs.process_bytes = std::nullopt;
  EXPECT_EQ(MemoryBudget::Compute(inputs, {}).available_to_pool, 3 * kGiB);
}

TEST(MemoryBudgetTest, DefaultsLeaveOnlyHeadroom) {
  const MemoryBudget budget = MemoryBudget::Compute(kSharedDevice, {});
  EXPECT_EQ(budget.available_to_pool, 8 * kGiB);
  EXPECT_EQ(budget.available_without_headroom, 8 * kGiB - 256 * kMiB);
}

TEST(MemoryBudgetTest, LimitBoundsThePoolButNotLibraries) {
  const MemoryBudget budget = MemoryBudget::Compute(kSharedDevice, {.limit = 3 * kGiB});
  EXPECT_EQ(budget.available_to_pool, kGiB);
  EXPECT_EQ(budget.available_to_process, 8 * kGiB);
}

TEST(MemoryBudgetTest, FractionCountsEveryPoolAndTheContext) {
  BudgetInputs inputs = kSharedDevice;
  inputs.process_bytes = 4 * kGiB;
  const MemoryBudget budget = MemoryBudget::Compute(inputs, {.fraction = 0.5});
  EXPECT_EQ(budget.available_to_pool, 4 * kGiB);
  EXPECT_EQ(budget.max_reserved_bytes, 6 * kGiB);
}

TEST(MemoryBudgetTest, ProcessBytesBelowThePoolsAreIgnored) {
  BudgetInputs inputs = kSharedDevice;
  inputs.process_bytes = kGiB;
  EXPECT_EQ(MemoryBudget::Compute(inputs, {.fraction = 0.5}).available_to_pool, 5 * kGiB);
}

TEST(MemoryBudgetTest, FreeBytesNeverExceedWhatThePoolsLeave) {
  BudgetInputs inputs = kSharedDevice;
  inputs.device_free_bytes = 16 * kGiB;
  EXPECT_EQ(MemoryBudget::Compute(inputs, {}).available_to_pool, 13 * kGiB);
}

}  // namespace
}  // namespace millpond::internal
