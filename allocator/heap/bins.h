#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "allocator/heap/block.h"

namespace millpond::internal {

// The blocks of one free list and size category, for exact best fit with ties broken by the lowest
// address.
//
// A two-level bitmap finds the size class. Most classes hold at most one block. Each is a splay
// tree, so frequently reused blocks stay near its root. The choice depends only on which blocks are
// free, so a job that repeats its requests repeats its layout.
class Bins {
 public:
  // For blocks that border unmapped addresses. They are chosen last, so that the layout does not
  // depend on how far the pool has grown.
  static constexpr unsigned kRangeEndBin = 1216;

  static unsigned GetSizeClass(std::size_t size) {
    const std::size_t units = size / kAlignment;
    const unsigned shift = std::bit_width(units | kClassesPerDoubling) - 1 - kClassBits;
    return shift * kClassesPerDoubling + (units >> shift);
  }

  bool empty() const { return summary_ == 0; }

  BlockId FindBestFit(BlockArray& blocks, std::size_t size) {
    unsigned bin = GetSizeClass(size);
    while (FindOccupied(bin)) {
      BlockId& root = roots_[bin];
      if (blocks[root].left == BlockId::kNone && blocks[root].size >= size) return root;
      if (const BlockId id = FindInTree(blocks, root, size); id != BlockId::kNone) return id;
      ++bin;
    }
    return BlockId::kNone;
  }

  void Insert(BlockArray& blocks, BlockId id, unsigned bin) {
    Block& block = blocks[id];
    block.bin = bin;
    if (roots_[bin] != BlockId::kNone) return InsertIntoTree(blocks, id);
    block.left = block.right = BlockId::kNone;
    roots_[bin] = id;
    occupied_[bin / 64] |= GetBitMask(bin);
    summary_ |= GetBitMask(bin / 64);
  }

  void Erase(BlockArray& blocks, BlockId id) {
    const Block& block = blocks[id];
    if (!IsOnlyBlockInBin(block, id)) return EraseFromTree(blocks, id);
    const unsigned bin = block.bin;
    roots_[bin] = BlockId::kNone;
    const std::uint64_t word = occupied_[bin / 64] &= ~GetBitMask(bin);
    summary_ &= ~(static_cast<std::uint64_t>(word == 0) << (bin / 64));
  }

  // Changes the extent of a block that is in these bins.
  void Move(BlockArray& blocks, BlockId id, Address address, std::size_t size, unsigned bin) {
    Block& block = blocks[id];
    const bool stays_in_bin = bin == block.bin && IsOnlyBlockInBin(block, id);
    if (!stays_in_bin) Erase(blocks, id);
    block.address = address;
    block.size = size;
    if (!stays_in_bin) Insert(blocks, id, bin);
  }

  // Appends the blocks that could hold a page, and the largest `max_small_count` others. Returns
  // whether that was all of them.
  bool AppendLargest(const BlockArray& blocks, std::size_t max_small_count,
                     std::vector<BlockId>& ids) const;

 private:
  static constexpr unsigned kClassBits = 5;
  static constexpr unsigned kClassesPerDoubling = 1U << kClassBits;

  static std::uint64_t GetBitMask(unsigned index) { return std::uint64_t{1} << (index % 64); }

  bool IsOnlyBlockInBin(const Block& block, BlockId id) const {
    return roots_[block.bin] == id && block.left == BlockId::kNone && block.right == BlockId::kNone;
  }

  // Advances `bin` to the first occupied one, if there is any.
  bool FindOccupied(unsigned& bin) const {
    if (const std::uint64_t remainder = occupied_[bin / 64] >> (bin % 64); remainder != 0) {
      bin += std::countr_zero(remainder);
      return true;
    }
    const std::uint64_t later = summary_ & (~std::uint64_t{1} << (bin / 64));
    if (later == 0) return false;
    const unsigned word = std::countr_zero(later);
    bin = word * 64 + std::countr_zero(occupied_[word]);
    return true;
  }

  static BlockId FindInTree(BlockArray& blocks, BlockId& root, std::size_t size);
  void InsertIntoTree(BlockArray& blocks, BlockId id);
  void EraseFromTree(BlockArray& blocks, BlockId id);

  std::uint64_t summary_ = 0;
  std::array<std::uint64_t, kRangeEndBin / 64 + 1> occupied_{};
  std::array<BlockId, kRangeEndBin + 1> roots_{};
};

}  // namespace millpond::internal
