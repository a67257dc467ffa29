#include "allocator/heap/free_block_snapshot.h"

#include <algorithm>
#include <utility>

namespace millpond::internal {
namespace {

std::optional<Address> FindSmallestRun(const std::vector<Extent>& runs, std::size_t size) {
  const Extent* best = nullptr;
  for (const Extent& run : runs) {
    if (run.size >= size && (best == nullptr || run.size < best->size)) best = &run;
  }
  return best != nullptr ? std::optional(best->address) : std::nullopt;
}

}  // namespace

std::span<const FreeBlock> FreeBlockSnapshot::FindOverlapping(Extent extent) const {
  return {std::ranges::upper_bound(blocks_, extent.address, {}, &FreeBlock::address) - 1,
          std::ranges::lower_bound(blocks_, extent.end(), {}, &FreeBlock::address)};
}

bool FreeBlockSnapshot::IsFreeWithoutWait(Extent extent) const {
  Address reached = extent.address;
  for (auto block = std::ranges::upper_bound(blocks_, reached, {}, &FreeBlock::end);
       reached < extent.end() && block != blocks_.end() && block->address <= reached &&
       block->wait_cost == kNoWait;
       ++block) {
    reached = block->end();
  }
  return reached >= extent.end();
}

std::vector<Extent> FreeBlockSnapshot::FindRuns(WaitCost max_wait_cost) const {
  std::vector<Extent> runs;
  runs.reserve(blocks_.size());
  for (const FreeBlock& block : blocks_) {
    if (block.wait_cost > max_wait_cost) continue;
    if (!block.starts_range && !runs.empty() && runs.back().end() == block.address) {
      runs.back().size += block.size;
    } else {
      runs.push_back({block.address, block.size});
    }
  }
  return runs;
}

std::optional<Address> FreeBlockSnapshot::FindRun(std::size_t size, WaitCost max_wait_cost) const {
  // A sliding window over adjacent blocks finds the lowest cost of any `size` bytes.
  std::optional<WaitCost> min_wait_cost;
  std::size_t first = 0;
  for (std::size_t last = 0; last < blocks_.size() && min_wait_cost != kNoWait; ++last) {
    const FreeBlock& block = blocks_[last];
    if (min_wait_cost ? block.wait_cost >= *min_wait_cost : block.wait_cost > max_wait_cost) {
      first = last + 1;
      continue;
    }
    if (first < last && (block.starts_range || blocks_[last - 1].end() != block.address)) {
      first = last;
    }
    while (first <= last && block.end() - blocks_[first].address >= size) {
      // Only a window without its most expensive block can cost less.
      const auto window = std::span(blocks_).subspan(first, last + 1 - first);
      const auto most_expensive =
          std::ranges::max_element(window.rbegin(), window.rend(), {}, &FreeBlock::wait_cost);
      min_wait_cost = most_expensive->wait_cost;
      first = last + 1 - static_cast<std::size_t>(most_expensive - window.rbegin());
    }
  }
  return min_wait_cost ? FindSmallestRun(FindRuns(*min_wait_cost), size) : std::nullopt;
}

}  // namespace millpond::internal
