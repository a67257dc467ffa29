#pragma once

#include <cstdint>
#include <vector>

#include "allocator/heap/block.h"

namespace millpond::internal {

// Finds an allocated block by its address. Collision chains are linked through the block records,
// newest first, so the map stores only its buckets.
class AllocatedBlockMap {
 public:
  AllocatedBlockMap() : buckets_(std::size_t{1} << kInitialBucketBits) {}

  std::size_t size() const { return size_; }

  // Guarantees that the next Insert does not throw.
  void ReserveOne(BlockArray& blocks) {
    if (size_ >= capacity_) [[unlikely]] {
      Rehash(blocks);
    }
  }

  void Insert(BlockArray& blocks, BlockId id) {
    LinkBlock(blocks, id);
    ++size_;
  }

  // Returns the link that holds the block's id, or kNone if no allocated block starts at `address`.
  BlockId& Find(BlockArray& blocks, Address address) {
    BlockId* link = &GetBucket(address);
    while (blocks[*link].address != address && *link != BlockId::kNone) link = &blocks[*link].left;
    return *link;
  }

  void Erase(const BlockArray& blocks, BlockId& link) {
    link = blocks[link].left;
    --size_;
  }

  std::vector<BlockId> List(const BlockArray& blocks) const;

 private:
  static constexpr unsigned kInitialBucketBits = 12;
  static constexpr std::size_t kBucketsPerBlock = 4;

  BlockId& GetBucket(Address address) {
    return buckets_[(address * 0x9E3779B97F4A7C15U) >> shift_];
  }

  void LinkBlock(BlockArray& blocks, BlockId id) {
    Block& block = blocks[id];
    BlockId& head = GetBucket(block.address);
    block.left = head;
    head = id;
  }

  void Rehash(BlockArray& blocks);

  std::vector<BlockId> buckets_;
  std::size_t size_ = 0;
  std::size_t capacity_ = (std::size_t{1} << kInitialBucketBits) / kBucketsPerBlock;
  unsigned shift_ = 64 - kInitialBucketBits;
};

}  // namespace millpond::internal
