#include "allocator/policy/cache_decay.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "millpond/size.h"

namespace millpond::test {
namespace {

// A pool that reserves 1.25 times its peak, sampled ten times a second with idle_seconds=20.
class CacheDecayTest : public ::testing::Test {
 protected:
  void RunFor(double seconds, std::size_t allocated_bytes, bool is_allocating = true) {
    for (const double end = now_ + seconds - 0.05; now_ < end; now_ += 0.1) {
      reserved_bytes_ = std::max(reserved_bytes_, is_allocating ? allocated_bytes / 4 * 5 : 0);
      decay_.AddSample({now_, allocated_bytes, reserved_bytes_, is_allocating}, 20);
      const std::size_t kept_bytes = decay_.GetBytesToKeep(is_device_nearly_full_);
      if (kept_bytes < reserved_bytes_) ++release_count_;
      decay_.RecordRelease(reserved_bytes_ - kept_bytes);
      reserved_bytes_ = kept_bytes;
    }
  }

  internal::CacheDecay decay_;
  double now_ = 1000;
  std::size_t reserved_bytes_ = 0;
  int release_count_ = 0;
  bool is_device_nearly_full_ = false;
};

TEST_F(CacheDecayTest, ActiveJobReleasesOldPeakAfterIdleSeconds) {
  RunFor(1, 6 * kGiB);
  RunFor(19, kMiB);
  EXPECT_EQ(release_count_, 0);
  RunFor(2, kMiB);
  EXPECT_LE(reserved_bytes_, 2 * kMiB);
}

TEST_F(CacheDecayTest, GrowthAtLowUsageDoesNotPreserveOldPeak) {
  RunFor(1, 6 * kGiB);
  RunFor(19.9, kMiB);
  reserved_bytes_ += 2 * kMiB;
  RunFor(2, kMiB);
  EXPECT_LE(reserved_bytes_, 64 * kMiB);
}

TEST_F(CacheDecayTest, JobThatRegrowsAtOnceIsReleasedOnlyOnce) {
  RunFor(1, 10 * kGiB);
  for (int sample = 0; sample < 1000; ++sample) {
    reserved_bytes_ = std::max(reserved_bytes_, 9 * kGiB);
    RunFor(0.1, 5 * kGiB);
  }
  EXPECT_EQ(release_count_, 1);
}

TEST_F(CacheDecayTest, IdleJobKeepsOnlyAllocatedBytes) {
  RunFor(1, 4 * kGiB);
  RunFor(21, 4 * kGiB, /*is_allocating=*/false);
  EXPECT_EQ(reserved_bytes_, 4 * kGiB);
}

TEST_F(CacheDecayTest, NearlyFullDeviceShortensWindow) {
  is_device_nearly_full_ = true;
  RunFor(1, 6 * kGiB);
  RunFor(6, kMiB);
  EXPECT_LE(reserved_bytes_, 2 * kMiB);
}

TEST_F(CacheDecayTest, RecurringPeakIsNeverReleased) {
  is_device_nearly_full_ = true;
  for (int step = 0; step < 500; ++step) {
    RunFor(0.1, 8 * kGiB - step % 7 * 50 * kMiB);
    RunFor(4, 2 * kGiB);
  }
  EXPECT_EQ(release_count_, 0);
}

TEST_F(CacheDecayTest, EvaluationPauseCausesOneReleaseOnly) {
  for (int epoch = 0; epoch < 20; ++epoch) {
    RunFor(300, 8 * kGiB);
    RunFor(90 + epoch % 3 * 20, 2 * kGiB);
  }
  EXPECT_EQ(release_count_, 1);
}

TEST_F(CacheDecayTest, LearnedWindowExpires) {
  for (int epoch = 0; epoch < 2; ++epoch) {
    RunFor(10, 8 * kGiB);
    RunFor(90, 2 * kGiB);
  }
  RunFor(3600, 8 * kGiB);
  RunFor(21, 2 * kGiB);
  EXPECT_LT(reserved_bytes_, 3 * kGiB);
}

}  // namespace
}  // namespace millpond::test
