#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "allocator/heap/bins.h"
#include "allocator/heap/block.h"
#include "allocator/heap/free_block_snapshot.h"

namespace millpond::internal {

inline constexpr std::size_t kAllBlocks = std::numeric_limits<std::size_t>::max();

// The free blocks of one stream, or those of FreeListId::kShared or kUnmapped.
class FreeList {
 public:
  explicit FreeList(FreeListId free_list_id) : id_(free_list_id) {}

  FreeListId id() const { return id_; }
  bool empty() const {
    return std::ranges::all_of(categories_, &Bins::empty) &&
           std::ranges::all_of(added_categories_,
                               [](const auto& entry) { return entry.second.empty(); });
  }
  Bins& operator[](SizeCategory category) {
    if (category > SizeCategory::kDedicated) [[unlikely]] {
      return GetAddedCategory(category);
    }
    return categories_[static_cast<std::size_t>(category)];
  }

 private:
  [[gnu::cold]] Bins& GetAddedCategory(SizeCategory category);

  FreeListId id_;
  std::array<Bins, 3> categories_;
  std::map<SizeCategory, Bins> added_categories_;  // Created on first use.
};

// Splits and coalesces blocks within address ranges. It makes no CUDA call, and does not interpret
// free list ids or sequence numbers. A block is "taken" while it is in no free list.
class Heap {
 public:
  Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  BlockArray& blocks() { return blocks_; }
  Block& operator[](BlockId id) { return blocks_[id]; }
  const Block& operator[](BlockId id) const { return blocks_[id]; }
  FreeList& free_list(FreeListId free_list_id) {
    return *free_lists_[static_cast<std::size_t>(free_list_id)];
  }
  std::size_t free_list_count() const { return free_lists_.size(); }
  FreeList& AddFreeList();
  // In the order in which their pages are released.
  const std::vector<SizeCategory>& categories() const { return categories_; }
  void AddCategory(SizeCategory category);
  // Changes whenever a free block of the category does.
  std::uint64_t version(SizeCategory category) const {
    return versions_[static_cast<std::size_t>(category)];
  }

  // Returns a taken block that spans a new address range.
  BlockId AddRange(SizeCategory category, Address address, std::size_t size);
  // Removes a taken block that spans its whole range.
  void RemoveRange(BlockId id) { blocks_.Delete(id); }

  // Returns the best fit in `own` and the shared list, or kNone.
  BlockId FindBestFit(FreeList& own, SizeCategory category, std::size_t size) {
    const BlockId own_fit = own[category].FindBestFit(blocks_, size);
    return shared_list_[category].empty() ? own_fit : CompareWithShared(own_fit, category, size);
  }

  // Takes the first `size` bytes of a free block.
  BlockId TakeFront(BlockId id, std::size_t size) {
    blocks_.ReserveOne();
    Block& source = blocks_[id];
    AdvanceVersion(source.category);
    Bins& bins = free_list(source.free_list_id)[source.category];
    if (source.size == size) {
      bins.Erase(blocks_, id);
      source.free_list_id = FreeListId::kNone;
      return id;
    }
    const BlockId taken = blocks_.New();
    blocks_[taken] = {.address = source.address,
                      .size = size,
                      .sequence = 0,
                      .previous = source.previous,
                      .next = id,
                      .category = source.category};
    blocks_[source.previous].next = taken;
    source.previous = taken;
    const std::size_t remainder = source.size - size;
    bins.Move(
        blocks_, id, source.address + size, remainder,
        source.bin == Bins::kRangeEndBin ? Bins::kRangeEndBin : Bins::GetSizeClass(remainder));
    return taken;
  }

  // Takes the last `size` bytes of a larger free block.
  BlockId TakeBack(BlockId id, std::size_t size) {
    const BlockId taken = blocks_.New();
    Block& source = blocks_[id];
    AdvanceVersion(source.category);
    const std::size_t remainder = source.size - size;
    blocks_[taken] = {.address = source.address + remainder,
                      .size = size,
                      .sequence = 0,
                      .previous = id,
                      .next = source.next,
                      .category = source.category};
    blocks_[source.next].previous = taken;
    source.next = taken;
    free_list(source.free_list_id)[source.category].Move(blocks_, id, source.address, remainder,
                                                         Bins::GetSizeClass(remainder));
    return taken;
  }

  // Takes an extent that starts in free block `first` and may continue through adjacent free blocks
  // of any list. The remainders stay in their lists, and `first` keeps the lower one.
  BlockId TakeExtent(BlockId first, Address address, std::size_t size);

  // Inserts a taken block and coalesces it with adjacent blocks of the same list, and with those of
  // the shared list if `coalesces_shared`. Returns the coalesced block.
  BlockId InsertFreeBlock(BlockId id, FreeList& to, SequenceNumber sequence,
                          bool coalesces_shared) {
    Block& block = blocks_[id];
    AdvanceVersion(block.category);
    Bins& bins = to[block.category];
    if (coalesces_shared && !shared_list_[block.category].empty()) [[unlikely]] {
      CoalesceSharedBlocks(id);
    }
    const FreeListId free_list_id = to.id();
    const bool coalesces_previous = blocks_[block.previous].free_list_id == free_list_id;
    const bool coalesces_next = blocks_[block.next].free_list_id == free_list_id;
    if (!coalesces_previous && !coalesces_next) {
      block.free_list_id = free_list_id;
      block.sequence = sequence;
      bins.Insert(blocks_, id, SelectBin(block.size, block.next));
      return id;
    }
    // Extending the adjacent block's record often leaves its bin unchanged.
    Address address = block.address;
    std::size_t size = block.size;
    const BlockId kept = coalesces_next ? block.next : block.previous;
    Unlink(id);
    if (coalesces_previous && coalesces_next) {
      const BlockId lower = blocks_[kept].previous;
      address = blocks_[lower].address;
      size += blocks_[lower].size;
      sequence = std::max(sequence, blocks_[lower].sequence);
      bins.Erase(blocks_, lower);
      Unlink(lower);
    }
    Block& merged = blocks_[kept];
    merged.sequence = std::max(sequence, merged.sequence);
    size += merged.size;
    bins.Move(blocks_, kept, std::min(address, merged.address), size, SelectBin(size, merged.next));
    return kept;
  }

  // Appends the blocks of a free list, as Bins::AppendLargest does.
  bool AppendFree(FreeListId free_list_id, SizeCategory category, std::vector<BlockId>& ids,
                  std::size_t max_small_count = kAllBlocks) {
    return free_list(free_list_id)[category].AppendLargest(blocks_, max_small_count, ids);
  }
  // Returns free blocks `ids` and the free blocks next to them, in address order.
  std::vector<FreeBlock> ListRunsThrough(std::span<const BlockId> ids);

 private:
  void AdvanceVersion(SizeCategory category) { ++versions_[static_cast<std::size_t>(category)]; }

  unsigned SelectBin(std::size_t size, BlockId next) const {
    return blocks_[next].free_list_id == FreeListId::kUnmapped ? Bins::kRangeEndBin
                                                               : Bins::GetSizeClass(size);
  }

  void Unlink(BlockId id) {
    const Block& block = blocks_[id];
    blocks_[block.previous].next = block.next;
    blocks_[block.next].previous = block.previous;
    blocks_.Delete(id);
  }

  BlockId CompareWithShared(BlockId own_fit, SizeCategory category, std::size_t size);
  void CoalesceSharedBlocks(BlockId id);

  BlockArray blocks_;
  std::array<std::uint64_t, kMaxCategoryCount> versions_{};
  std::vector<std::unique_ptr<FreeList>> free_lists_;
  FreeList& shared_list_;
  std::vector<SizeCategory> categories_ = {SizeCategory::kDedicated, SizeCategory::kLarge,
                                           SizeCategory::kSmall};
};

}  // namespace millpond::internal
