#include "allocator/heap/bins.h"

#include <utility>

namespace millpond::internal {
namespace {

struct Key {
  std::size_t size = 0;
  Address address = 0;

  bool IsBelow(const Block& block) const {
    return size != block.size ? size < block.size : address < block.address;
  }
};

// Top-down splaying. The new root is the key's block or, if there is none, one adjacent in order.
BlockId Splay(BlockArray& blocks, BlockId root, Key key) {
  BlockId lower = BlockId::kNone;
  BlockId higher = BlockId::kNone;
  BlockId* lower_end = &lower;
  BlockId* higher_end = &higher;
  // Descends toward `near` and attaches the passed nodes to the opposite tree. False at a leaf.
  const auto descend = [&](BlockId Block::*near, BlockId Block::*far, BlockId*& end) {
    Block* node = &blocks[root];
    const BlockId child_id = node->*near;
    if (child_id == BlockId::kNone) return false;
    Block& child = blocks[child_id];
    if (child.address != key.address && key.IsBelow(child) == (near == &Block::left)) {
      node->*near = child.*far;
      child.*far = std::exchange(root, child_id);
      node = &child;
      if (node->*near == BlockId::kNone) return false;
    }
    *end = root;
    end = &(node->*near);
    root = *end;
    return true;
  };
  while (blocks[root].address != key.address &&
         (key.IsBelow(blocks[root]) ? descend(&Block::left, &Block::right, higher_end)
                                    : descend(&Block::right, &Block::left, lower_end))) {
  }
  Block& top = blocks[root];
  *lower_end = top.left;
  *higher_end = top.right;
  top.left = lower;
  top.right = higher;
  return root;
}

}  // namespace

BlockId Bins::FindInTree(BlockArray& blocks, BlockId& root, std::size_t size) {
  root = Splay(blocks, root, {size, 0});
  Block& top = blocks[root];
  if (top.size >= size) return root;
  if (top.right != BlockId::kNone) top.right = Splay(blocks, top.right, {size, 0});
  return top.right;
}

void Bins::InsertIntoTree(BlockArray& blocks, BlockId id) {
  Block& block = blocks[id];
  const Key key{block.size, block.address};
  const BlockId next = Splay(blocks, std::exchange(roots_[block.bin], id), key);
  if (key.IsBelow(blocks[next])) {
    block.left = std::exchange(blocks[next].left, BlockId::kNone);
    block.right = next;
  } else {
    block.left = next;
    block.right = std::exchange(blocks[next].right, BlockId::kNone);
  }
}

void Bins::EraseFromTree(BlockArray& blocks, BlockId id) {
  const Block& block = blocks[id];
  const Key key{block.size, block.address};
  BlockId& root = roots_[block.bin];
  if (root != id) Splay(blocks, root, key);
  if (block.left == BlockId::kNone) {
    root = block.right;
  } else {
    root = Splay(blocks, block.left, key);
    blocks[root].right = block.right;
  }
}

bool Bins::AppendLargest(const BlockArray& blocks, std::size_t max_small_count,
                         std::vector<BlockId>& ids) const {
  for (std::uint64_t words = summary_; words != 0; words -= std::bit_floor(words)) {
    const unsigned word = std::bit_width(words) - 1;
    for (std::uint64_t bits = occupied_[word]; bits != 0; bits -= std::bit_floor(bits)) {
      const unsigned bin = word * 64 + std::bit_width(bits) - 1;
      const bool is_small = bin < GetSizeClass(kMinPageBytes);
      ids.push_back(roots_[bin]);
      for (std::size_t next = ids.size() - 1; next < ids.size(); ++next) {
        if (is_small && max_small_count-- == 0) {
          ids.resize(next);
          return false;
        }
        const Block& block = blocks[ids[next]];
        if (block.left != BlockId::kNone) ids.push_back(block.left);
        if (block.right != BlockId::kNone) ids.push_back(block.right);
      }
    }
  }
  return true;
}

}  // namespace millpond::internal
