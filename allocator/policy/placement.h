#pragma once

#include "allocator/heap/block.h"
#include "allocator/policy/tuning.h"

namespace millpond::internal {

// Whether a request of `size` bytes takes the end of free block `id`, and not its start.
//
// Blocks of different sizes tend to have different lifetimes, and a block pins every page that it
// touches. Smaller blocks therefore collect at the end of a free block, and larger ones at its
// start.
inline bool ShouldTakeBack(const BlockArray& blocks, BlockId id, std::size_t size) {
  const Block& source = blocks[id];
  const Block& previous = blocks[source.previous];
  if (previous.size <= size || source.size == size || previous.free_list_id != FreeListId::kNone) {
    return false;
  }
  const Block& next = blocks[source.next];
  return (previous.size > kSeparatedSizeRatio * size ||
          source.size >= kSpaciousBlockRatio * size) &&
         (next.size < previous.size || next.free_list_id == FreeListId::kUnmapped);
}

}  // namespace millpond::internal
