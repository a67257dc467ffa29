#include "allocator/heap/allocated_block_map.h"

namespace millpond::internal {

std::vector<BlockId> AllocatedBlockMap::List(const BlockArray& blocks) const {
  std::vector<BlockId> ids;
  ids.reserve(size_);
  for (BlockId id : buckets_) {
    for (; id != BlockId::kNone; id = blocks[id].left) ids.push_back(id);
  }
  return ids;
}

void AllocatedBlockMap::Rehash(BlockArray& blocks) {
  const std::vector<BlockId> ids = List(blocks);
  buckets_ = std::vector<BlockId>(buckets_.size() * 2);
  capacity_ *= 2;
  --shift_;
  for (const BlockId id : ids) LinkBlock(blocks, id);
}

}  // namespace millpond::internal
