#include "allocator/heap/heap.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace millpond::internal {
namespace {

std::vector<std::unique_ptr<FreeList>> CreateFixedFreeLists() {
  std::vector<std::unique_ptr<FreeList>> free_lists;
  for (const FreeListId free_list_id :
       {FreeListId::kNone, FreeListId::kUnmapped, FreeListId::kShared}) {
    free_lists.push_back(std::make_unique<FreeList>(free_list_id));
  }
  return free_lists;
}

auto GetFitOrder(const Block& block) {
  return std::tuple(block.bin == Bins::kRangeEndBin, block.size, block.address);
}

}  // namespace

Heap::Heap() : free_lists_(CreateFixedFreeLists()), shared_list_(free_list(FreeListId::kShared)) {}

Bins& FreeList::GetAddedCategory(SizeCategory category) { return added_categories_[category]; }

void Heap::AddCategory(SizeCategory category) {
  if (std::ranges::count(categories_, category) == 0) categories_.push_back(category);
}

FreeList& Heap::AddFreeList() {
  return *free_lists_.emplace_back(
      std::make_unique<FreeList>(static_cast<FreeListId>(free_lists_.size())));
}

BlockId Heap::AddRange(SizeCategory category, Address address, std::size_t size) {
  const BlockId id = blocks_.New();
  blocks_[id] = {.address = address, .size = size, .sequence = 0, .category = category};
  return id;
}

BlockId Heap::CompareWithShared(BlockId own_fit, SizeCategory category, std::size_t size) {
  const BlockId shared = shared_list_[category].FindBestFit(blocks_, size);
  if (shared == BlockId::kNone) return own_fit;
  if (own_fit == BlockId::kNone) return shared;
  return GetFitOrder(blocks_[shared]) < GetFitOrder(blocks_[own_fit]) ? shared : own_fit;
}

BlockId Heap::TakeExtent(BlockId first, Address address, std::size_t size) {
  BlockId taken = BlockId::kNone;
  if (address == blocks_[first].address) {
    taken = TakeFront(first, std::min(size, blocks_[first].size));
  } else {
    const StreamPosition position = blocks_[first].position();
    taken = TakeBack(first, blocks_[first].end() - address);
    if (blocks_[taken].size > size) {
      const BlockId upper =
          AddRange(blocks_[taken].category, address + size, blocks_[taken].size - size);
      blocks_[upper].previous = taken;
      blocks_[upper].next = blocks_[taken].next;
      blocks_[blocks_[taken].next].previous = upper;
      blocks_[taken].next = upper;
      blocks_[taken].size = size;
      InsertFreeBlock(upper, free_list(position.free_list_id), position.sequence,
                      /*coalesces_shared=*/false);
    }
  }
  while (blocks_[taken].size < size) {
    const BlockId next = blocks_[taken].next;
    const BlockId part = TakeFront(next, std::min(size - blocks_[taken].size, blocks_[next].size));
    blocks_[taken].size += blocks_[part].size;
    Unlink(part);
  }
  return taken;
}

// Sorting only the start of each run costs a fraction of sorting every block.
std::vector<FreeBlock> Heap::ListRunsThrough(std::span<const BlockId> ids) {
  std::vector<BlockId> listed;
  std::vector<std::pair<Address, BlockId>> run_starts;
  std::vector<FreeBlock> blocks;
  // Nothing may throw while blocks are marked.
  listed.reserve(3 * ids.size());
  run_starts.reserve(3 * ids.size());
  blocks.reserve(3 * ids.size());
  for (const BlockId id : ids) {
    for (const BlockId candidate : {blocks_[id].previous, id, blocks_[id].next}) {
      Block& block = blocks_[candidate];
      if (block.free_list_id < FreeListId::kShared || block.is_listed) continue;
      block.is_listed = true;
      listed.push_back(candidate);
    }
  }
  for (const BlockId id : listed) {
    if (!blocks_[blocks_[id].previous].is_listed) run_starts.emplace_back(blocks_[id].address, id);
  }
  std::ranges::sort(run_starts, {}, &std::pair<Address, BlockId>::first);
  for (const auto& [address, start] : run_starts) {
    for (BlockId id = start; blocks_[id].is_listed; id = blocks_[id].next) {
      Block& block = blocks_[id];
      block.is_listed = false;
      blocks.push_back({{block.address, block.size}, id, block.previous == BlockId::kNone});
    }
  }
  return blocks;
}

void Heap::CoalesceSharedBlocks(BlockId id) {
  Block& block = blocks_[id];
  for (const BlockId adjacent : {block.previous, block.next}) {
    if (blocks_[adjacent].free_list_id != FreeListId::kShared) continue;
    shared_list_[block.category].Erase(blocks_, adjacent);
    block.address = std::min(block.address, blocks_[adjacent].address);
    block.size += blocks_[adjacent].size;
    Unlink(adjacent);
  }
}

}  // namespace millpond::internal
