#include "allocator/heap/heap.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "allocator/heap/allocated_block_map.h"
#include "allocator/heap/free_block_snapshot.h"

namespace millpond::internal {
namespace {

constexpr Address kBase = kTiB;

// A reference implementation: free extents by address, searched linearly.
class NaiveHeap {
 public:
  void InsertFreeBlock(Address address, std::size_t size) {
    if (const auto next = free_extents_.extract(address + size)) size += next.mapped();
    const auto next = free_extents_.lower_bound(address);
    if (next != free_extents_.begin() &&
        std::prev(next)->first + std::prev(next)->second == address) {
      std::prev(next)->second += size;
    } else {
      free_extents_[address] = size;
    }
  }

  Address TakeExtent(std::size_t size) {
    std::pair<std::size_t, Address> best{SIZE_MAX, 0};
    for (const auto& [address, free_bytes] : free_extents_) {
      if (free_bytes >= size) best = std::min(best, {free_bytes, address});
    }
    free_extents_.erase(best.second);
    if (best.second != 0 && best.first > size)
      free_extents_[best.second + size] = best.first - size;
    return best.second;
  }

 private:
  std::map<Address, std::size_t> free_extents_;
};

TEST(Heap, PlacementEqualsNaiveBestFit) {
  // Sizes of every magnitude, and then many that share one class.
  for (const std::size_t min_value : {kAlignment, 64 * kMiB}) {
    Heap heap;
    FreeList& free_list = heap.AddFreeList();
    NaiveHeap naive;
    heap.InsertFreeBlock(heap.AddRange(SizeCategory::kLarge, kBase, 64 * kGiB), free_list, 0,
                         false);
    naive.InsertFreeBlock(kBase, 64 * kGiB);
    std::mt19937_64 random(min_value);
    std::vector<BlockId> allocated;
    for (int i = 0; i < 30'000; ++i) {
      if (allocated.empty() || random() % 100 < 52) {
        const std::size_t spread = std::size_t{1} << random() % (min_value == kAlignment ? 22 : 10);
        const std::size_t size = min_value + random() % spread * kAlignment;
        const BlockId fit = heap.FindBestFit(free_list, SizeCategory::kLarge, size);
        ASSERT_EQ(heap[fit].address, naive.TakeExtent(size));
        if (fit != BlockId::kNone) allocated.push_back(heap.TakeFront(fit, size));
      } else {
        std::swap(allocated[random() % allocated.size()], allocated.back());
        naive.InsertFreeBlock(heap[allocated.back()].address, heap[allocated.back()].size);
        heap.InsertFreeBlock(allocated.back(), free_list, 0, false);
        allocated.pop_back();
      }
    }
  }
}

TEST(Heap, CoalescesWithinOneFreeListAndKeepsLatestSequence) {
  Heap heap;
  FreeList& own_list = heap.AddFreeList();
  FreeList& other_list = heap.AddFreeList();
  const BlockId remainder = heap.InsertFreeBlock(
      heap.AddRange(SizeCategory::kLarge, kBase, 4 * kMiB), other_list, 0, false);
  const BlockId first = heap.TakeFront(remainder, kMiB);
  const BlockId second = heap.TakeFront(remainder, kMiB);
  heap.InsertFreeBlock(second, own_list, 7, false);
  const Block& merged = heap[heap.InsertFreeBlock(first, own_list, 3, false)];
  EXPECT_EQ(merged.size, 2 * kMiB);
  EXPECT_EQ(merged.sequence, 7);
  EXPECT_EQ(heap.FindBestFit(own_list, SizeCategory::kLarge, 3 * kMiB), BlockId::kNone);
}

TEST(Heap, TakeExtentSpansFreeLists) {
  Heap heap;
  FreeList& own_list = heap.AddFreeList();
  FreeList& other_list = heap.AddFreeList();
  const BlockId remainder = heap.InsertFreeBlock(
      heap.AddRange(SizeCategory::kLarge, kBase, 8 * kMiB), other_list, 0, false);
  const BlockId lower =
      heap.InsertFreeBlock(heap.TakeFront(remainder, 4 * kMiB), own_list, 0, false);
  const BlockId taken = heap.TakeExtent(lower, kBase + kMiB, 5 * kMiB);
  EXPECT_EQ(heap[taken].size, 5 * kMiB);
  EXPECT_EQ(heap[heap.FindBestFit(own_list, SizeCategory::kLarge, 1)].size, kMiB);
  EXPECT_EQ(heap[heap.FindBestFit(other_list, SizeCategory::kLarge, 1)].address, kBase + 6 * kMiB);
}

TEST(Bins, SizeClassIsMonotonicAndInRange) {
  EXPECT_LT(Bins::GetSizeClass(4 * kLargestRequest), Bins::kRangeEndBin);
  for (std::size_t size = kAlignment; size < kLargestRequest; size += size / 50 + kAlignment) {
    ASSERT_LE(Bins::GetSizeClass(size), Bins::GetSizeClass(size + size / 50 + kAlignment));
  }
}

TEST(AllocatedBlockMap, FindsEveryBlockAfterRehash) {
  Heap heap;
  AllocatedBlockMap table;
  for (Address i = 0; i < 10'000; ++i) {
    table.ReserveOne(heap.blocks());
    table.Insert(heap.blocks(), heap.AddRange(SizeCategory::kSmall, kBase + i * 512, 512));
  }
  for (Address i = 0; i < 10'000; ++i) {
    ASSERT_EQ(table.Find(heap.blocks(), kBase + i * 512 + 256), BlockId::kNone);
    BlockId& link = table.Find(heap.blocks(), kBase + i * 512);
    ASSERT_EQ(heap[link].address, kBase + i * 512);
    table.Erase(heap.blocks(), link);
  }
  EXPECT_EQ(table.size(), 0);
}

TEST(FreeBlockSnapshot, FindRunHasTheLowestWaitCostOfAnyWindow) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<FreeBlock> blocks;
    for (Address address = kBase; blocks.size() < 20; address = blocks.back().end()) {
      blocks.push_back({{address + (random() % 6 == 0 ? 1 : 0), 1 + random() % 4},
                        BlockId::kNone,
                        random() % 8 == 0,
                        random() % 10});
    }
    const FreeBlockSnapshot snapshot(blocks);
    const std::size_t size = 1 + random() % 14;
    std::optional<Address> expected;
    for (WaitCost cost = 0; cost <= 8 && !expected; ++cost) {
      std::vector<Extent> runs = snapshot.FindRuns(cost);
      std::erase_if(runs, [&](const Extent& run) { return run.size < size; });
      if (!runs.empty()) expected = std::ranges::min(runs, {}, &Extent::size).address;
    }
    ASSERT_EQ(snapshot.FindRun(size, 8), expected);
  }
}

TEST(FreeBlockSnapshot, FindRunPrefersLowestWaitCostWithinOneRange) {
  const FreeBlockSnapshot snapshot({{{100, 10}, {}, true, 9},
                                    {{200, 6}, {}, false, kNoWait},
                                    {{206, 6}, {}, false, 4},
                                    {{212, 6}, {}, true, kNoWait}});
  EXPECT_EQ(snapshot.FindRun(10, kEventAtFree), 200);
  EXPECT_EQ(snapshot.FindRun(10, kNoWait), std::nullopt);
  EXPECT_EQ(snapshot.FindRun(13, kEventAtFree), std::nullopt);
}

}  // namespace
}  // namespace millpond::internal
