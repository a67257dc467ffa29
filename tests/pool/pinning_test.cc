// Allocated blocks pin the pages that they touch: how much, and what the pool reports about it.
#include <cmath>
#include <random>
#include <tuple>

#include "absl/strings/str_format.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

class PinningTest : public Emulated {
 protected:
  // Fills `total_bytes` with alternating blocks, frees the temporaries, and returns their bytes.
  std::size_t LeaveLongLivedBlocks(std::size_t long_lived_bytes, std::size_t temporary_bytes,
                                   std::size_t total_bytes) {
    std::vector<void*> temporaries(total_bytes / (long_lived_bytes + temporary_bytes));
    for (void*& temporary : temporaries) {
      temporary = pool().Allocate(temporary_bytes, nullptr);
      std::ignore = pool().Allocate(long_lived_bytes, nullptr);
    }
    for (void* temporary : temporaries) pool().Free(temporary, nullptr);
    return temporaries.size() * temporary_bytes;
  }
};

TEST_F(PinningTest, LongLivedBlocksOfAnySizeLeaveTheTemporariesPagesFree) {
  for (const std::size_t temporary_bytes : {100 * kMiB, 93'000 * kKiB}) {
    for (std::size_t bytes = 4 * kKiB; bytes <= 256 * kMiB; bytes = bytes * 5 / 2) {
      SCOPED_TRACE(absl::StrFormat("%d between %d", bytes, temporary_bytes));
      Start({.capacity = 16 * kGiB});
      const std::size_t freed_bytes = LeaveLongLivedBlocks(bytes, temporary_bytes, 15 * kGiB);
      EXPECT_GE(pool().ReadAvailableMemory().free_page_bytes, freed_bytes - 16 * kGiB / 40);
      Stop();
    }
  }
}

TEST_F(PinningTest, BlocksOfDifferentSizesTakeOppositeEndsOfCachedMemory) {
  for (const std::size_t bytes : {3 * kMiB, 30 * kMiB, 70 * kMiB}) {
    Start({.capacity = 80 * kGiB});
    pool().Free(pool().Allocate(79 * kGiB, nullptr), nullptr);
    const std::size_t freed_bytes = LeaveLongLivedBlocks(bytes, 100 * kMiB, 72 * kGiB);
    EXPECT_GE(pool().ReadAvailableMemory().free_page_bytes, freed_bytes) << bytes;
    Stop();
  }
}

TEST_F(PinningTest, FailureNamesTheBlocksThatPinTheCache) {
  Start({}, {.limit = 8 * kMiB});
  std::vector<void*> pointers(16);
  for (void*& pointer : pointers) pointer = pool().Allocate(512 * kKiB, nullptr, Client("logits"));
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    if (i % 4 != 0) pool().Free(pointers[i], nullptr);
  }
  EXPECT_EQ(pool().ReadObtainableBytes(), 0);
  const OutOfMemory error = ExpectOutOfMemory(4 * kMiB, nullptr);
  EXPECT_EQ(error.shortage().pinning_blocks.size(), 4);
  EXPECT_THAT(error.what(),
              AllOf(HasSubstr("6.00 MiB is cached in pages that allocated blocks pin"),
                    HasSubstr(absl::StrFormat("512.00 KiB at %p (logits)", pointers[4]))));
  EXPECT_THAT(ExpectOutOfMemory(7 * kMiB, nullptr).shortage().pinning_blocks, IsEmpty());
}

// The kind of load on which millpond_generated's search finds the largest loss.
TEST_F(PinningTest, SurvivorsInCachedMemoryPinOnePageEachAndAreReported) {
  constexpr std::size_t kCapacity = 16 * kGiB;
  constexpr std::size_t kSurvivorCount = 100;
  Start({.capacity = kCapacity});
  pool().Free(pool().Allocate(15 * kGiB, nullptr), nullptr);
  std::vector<void*> pointers(kSurvivorCount * 32);
  for (void*& pointer : pointers) pointer = pool().Allocate(2 * kMiB, nullptr);
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    if (i % 32 != 0) pool().Free(pointers[i], nullptr);
  }
  const AvailableMemory memory = pool().ReadAvailableMemory();
  const std::size_t reported_bytes = memory.growth_bytes + memory.free_page_bytes;
  EXPECT_GE(reported_bytes, kCapacity - kSurvivorCount * kCapacity / 700);
  EXPECT_THAT(ExpectOutOfMemory(reported_bytes + 256 * kMiB, nullptr).what(),
              HasSubstr("in pages that allocated blocks pin. They include 2.00 MiB at"));
  FreeBlock(AllocateBlock(reported_bytes, nullptr), nullptr);
}

// A step lists only the largest free blocks of each stream, and here none of those is near a page.
TEST_F(PinningTest, ManyInterleavedFragmentsOfTwoBusyStreamsAreReclaimed) {
  Start({.lag = 1'000'000}, {.limit = 64 * kMiB});
  const std::array streams = {CreateAttachedStream(), CreateAttachedStream()};
  std::vector<void*> pointers(64 * kMiB / (4 * kKiB));
  for (void*& pointer : pointers) pointer = pool().Allocate(4 * kKiB, streams[0]);
  std::ranges::sort(pointers);
  for (CUstream stream : streams) testbed().StallStream(stream);
  const std::size_t half = pointers.size() / 2;
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    if (i >= half || i % 3 != 0) pool().Free(pointers[i], streams.at(i < half ? i / 3 % 2 : i % 2));
  }
  FreeBlock(AllocateBlock(32 * kMiB, streams[0]), streams[0]);
}

TEST_F(PinningTest, OneRequestOfTheReportedSizeAlwaysSucceeds) {
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Start({.capacity = 2 * kGiB + seed * 300 * kKiB,
           .virtual_memory = seed % 4 == 3 ? emulator::VirtualMemory::kUnsupported
                                           : emulator::VirtualMemory::kSupported,
           .lag = 200,
           .seed = seed},
          {.allow_unrecorded_uses = seed % 3 == 0});
    const std::array streams = {CreateAttachedStream(), CreateAttachedStream(),
                                CreateUnattachedStream()};
    std::optional<PrivatePool> private_pool(pool());
    std::vector<std::pair<Block, CUstream>> blocks;
    for (int step = 1; step <= 600; ++step) {
      ++testbed().clock();
      CUstream stream = streams.at(random() % streams.size());
      const auto bytes = static_cast<std::size_t>(std::exp2(10 + (random() % 1700) / 100.0));
      if (step % 150 == 0)
        pool().UpdateOptions(absl::StrFormat("limit=%d", kGiB + random() % kGiB));
      if (step % 20 == 0) {
        const AvailableMemory memory = pool().ReadAvailableMemory();
        const std::size_t reported_bytes = step % 40 == 0
                                               ? pool().ReadObtainableBytes()
                                               : memory.growth_bytes + memory.free_page_bytes;
        ASSERT_NO_THROW(pool().Free(pool().Allocate(reported_bytes, stream), stream)) << step;
      } else if (random() % 5 < 2 && !blocks.empty()) {
        std::swap(blocks[random() % blocks.size()], blocks.back());
        FreeBlock(blocks.back().first, blocks.back().second);
        blocks.pop_back();
      } else if (bytes > pool().ReadObtainableBytes()) {
        continue;
      } else if (random() % 30 == 0) {
        pool().Free(private_pool->Allocate(bytes, stream));
      } else {
        blocks.emplace_back(AllocateBlock(bytes, stream), stream);
      }
    }
    for (const auto& [block, stream] : blocks) FreeBlock(block, stream);
    private_pool.reset();
    Stop();
  }
}

}  // namespace
}  // namespace millpond::test
