// Random programs under a memory limit. Pass --gtest_shuffle and --gtest_repeat for other seeds.
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/random_program.h"

namespace millpond::test {
namespace {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr int kSlowdown = 6;
#else
constexpr int kSlowdown = 1;
#endif

class AnyDeviceRandomTest : public RandomProgramFixture {
 protected:
  std::vector<std::thread> StartPrograms(std::uint64_t seed, int thread_count, int step_count) {
    std::vector<std::thread> threads;
    threads.reserve(thread_count);
    for (int thread = 0; thread < thread_count; ++thread) {
      threads.push_back(StartThread([=, this] {
        RandomProgram program(*this, MakeSeededSource(seed + 1001 * thread));
        for (int step = 0; step < step_count / kSlowdown; ++step) program.RunStep();
      }));
    }
    return threads;
  }

  void RunPrograms(int seed_count, int thread_count, int step_count) {
    const std::uint64_t first =
        GTEST_FLAG_GET(shuffle) ? 100 * ::testing::UnitTest::GetInstance()->random_seed() : 0;
    for (std::uint64_t seed = first;
         seed < first + (UsesRealGpu() ? 2 : seed_count) && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      StartScenario(seed, thread_count);
      for (std::thread& thread : StartPrograms(seed, thread_count, step_count)) thread.join();
      EXPECT_GT(statistics().count(SlowPathStage::kBorrow) +
                    statistics().count(SlowPathStage::kReuseFinished),
                0);
      FinishScenario();
    }
  }
};

TEST_F(AnyDeviceRandomTest, OneThread) { RunPrograms(20, 1, 10'000); }
TEST_F(AnyDeviceRandomTest, FourThreads) { RunPrograms(20, 4, 2'000); }
TEST_F(AnyDeviceRandomTest, ThirtyTwoThreads) { RunPrograms(2, 32, 300); }

TEST_F(AnyDeviceRandomTest, TagsSuspendAndHostOverflow) {
  const std::uint64_t first =
      GTEST_FLAG_GET(shuffle) ? 100 * ::testing::UnitTest::GetInstance()->random_seed() : 0;
  std::uint64_t overflow_count = 0;
  for (std::uint64_t seed = first; seed < first + 10 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    StartScenario(seed, 1);
    if (statistics().backing == Backing::kSegments) continue;
    EnableHostMemory();
    for (std::thread& thread : StartPrograms(seed, 1, 2'000)) thread.join();
    overflow_count += statistics().overflow_allocations;
    FinishScenario();
  }
  EXPECT_GT(overflow_count, 0);
}

TEST_F(AnyDeviceRandomTest, ForkedChildFreesAndExitsWhileThreadsAllocate) {
  StartScenario(0, 4);
  void* inherited = pool().Allocate(kKiB, Stream::Legacy());
  std::vector<std::thread> threads = StartPrograms(0, 4, 2'000);
  for (int child = 0; child < 20; ++child) {
    if (fork() == 0) {
      pool().Free(inherited, Stream::Legacy());
      _exit(0);
    }
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
  }
  for (std::thread& thread : threads) thread.join();
  pool().Free(inherited, Stream::Legacy());
  FinishScenario();
}

TEST_F(AnyDeviceRandomTest, PoolIsUsableAfterDeviceReset) {
  if (UsesRealGpu()) GTEST_SKIP() << "A device reset would unload the testbed's kernels.";
  StartScenario(2, 4);
  const auto reset = reinterpret_cast<PFN_cuDevicePrimaryCtxReset_v11000>(
      internal::FindCall("cuDevicePrimaryCtxReset", 11000));
  for (int round = 0; round < 4; ++round) {
    for (std::thread& thread : StartPrograms(round, 4, 500)) thread.join();
    pool().PrepareForReset();
    testbed().DestroyEvents();
    ASSERT_EQ(reset(0), CUDA_SUCCESS);
  }
  FinishScenario();
}

}  // namespace
}  // namespace millpond::test
