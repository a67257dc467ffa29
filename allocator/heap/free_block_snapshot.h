#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "allocator/heap/block.h"

namespace millpond::internal {

// Orders free blocks by how long a stream would wait for them. Values up to kEventAtFree stand for
// events recorded at a free, oldest first. Values up to kEventAfterFree stand for events recorded
// later, which also cover unrelated work. No event covers a block at kUnreachable.
using WaitCost = std::uint64_t;
inline constexpr WaitCost kNoWait = 0;
inline constexpr WaitCost kEventAtFree = WaitCost{1} << 62;
inline constexpr WaitCost kEventAfterFree = WaitCost{1} << 63;
inline constexpr WaitCost kUnreachable = ~WaitCost{0};

struct Extent {
  Address address = 0;
  std::size_t size = 0;

  Address end() const { return address + size; }
};

struct FreeBlock : Extent {
  BlockId id{};
  bool starts_range = false;  // Two address ranges may be adjacent, but no block may span both.
  WaitCost wait_cost = kNoWait;
};

// The free blocks of one size category, from all free lists, in address order. Any change to the
// heap invalidates it.
class FreeBlockSnapshot {
 public:
  FreeBlockSnapshot() = default;
  // `blocks` are in address order.
  explicit FreeBlockSnapshot(std::vector<FreeBlock> blocks) : blocks_(std::move(blocks)) {}

  const std::vector<FreeBlock>& blocks() const { return blocks_; }

  // The blocks of an extent that is entirely free.
  std::span<const FreeBlock> FindOverlapping(Extent extent) const;

  bool IsFreeWithoutWait(Extent extent) const;

  // Returns the maximal runs of adjacent blocks that cost at most `max_wait_cost`.
  std::vector<Extent> FindRuns(WaitCost max_wait_cost) const;

  // Returns the start of the run of at least `size` bytes with the lowest cost, then the smallest.
  std::optional<Address> FindRun(std::size_t size, WaitCost max_wait_cost) const;

 private:
  std::vector<FreeBlock> blocks_;
};

}  // namespace millpond::internal
