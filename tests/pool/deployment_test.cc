#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using emulator::Deployment;

class DeploymentTest : public Emulated, public ::testing::WithParamInterface<Deployment> {};

TEST_P(DeploymentTest, FractionCountsContext) {
  Start({.capacity = 4 * kGiB, .context_bytes = 512 * kMiB, .deployment = GetParam()},
        {.fraction = 0.5});
  AllocateBlock(1536 * kMiB, nullptr);
  const Shortage shortage = ExpectOutOfMemory(64 * kMiB, nullptr).shortage();
  EXPECT_EQ(shortage.bound, Bound::kFraction);
  EXPECT_EQ(shortage.outside_pools_bytes, 512 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(Emulated, DeploymentTest,
                         ::testing::Values(Deployment::kHost, Deployment::kPidNamespace,
                                           Deployment::kMig, Deployment::kMps));

}  // namespace
}  // namespace millpond::test
