#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "allocator/base/arithmetic.h"
#include "millpond/size.h"

namespace millpond::internal {

using Address = std::uintptr_t;

// The driver's allocation granularity is a multiple of this.
inline constexpr std::size_t kMinPageBytes = 2 * kMiB;

// Small blocks have their own pages, so that a long-lived one cannot pin a large page. A dedicated
// block has a driver allocation to itself, which is never reused. kOverflow has the host-backed
// pages. From kFirstTagged on, each tag has a small and a large category of its own.
enum class SizeCategory : std::uint8_t { kSmall, kLarge, kDedicated, kOverflow, kFirstTagged };
constexpr SizeCategory GetSizeCategory(std::size_t bytes) {
  return bytes < kMinPageBytes ? SizeCategory::kSmall : SizeCategory::kLarge;
}

using TagIndex = std::uint8_t;
inline constexpr TagIndex kUntagged = 0;
inline constexpr std::size_t kMaxCategoryCount = 256;
inline constexpr std::size_t kMaxTagCount =
    (kMaxCategoryCount - static_cast<std::size_t>(SizeCategory::kFirstTagged)) / 2;

// Returns the tag's counterpart of kSmall or kLarge.
constexpr SizeCategory GetTaggedCategory(TagIndex tag, SizeCategory category) {
  return static_cast<SizeCategory>(static_cast<int>(category) +
                                   (tag == kUntagged ? 0 : 2 * tag + 2));
}
constexpr std::array<SizeCategory, 2> GetCategories(TagIndex tag) {
  return {GetTaggedCategory(tag, SizeCategory::kLarge),
          GetTaggedCategory(tag, SizeCategory::kSmall)};
}
// Unset for kDedicated and kOverflow, which all tags share.
constexpr std::optional<TagIndex> GetTag(SizeCategory category) {
  if (category <= SizeCategory::kLarge) return kUntagged;
  if (category < SizeCategory::kFirstTagged) return std::nullopt;
  return static_cast<TagIndex>(static_cast<int>(category) / 2 - 1);
}
constexpr bool IsSmall(SizeCategory category) {
  return static_cast<int>(category) % 2 == 0 && category != SizeCategory::kDedicated;
}
// Returns the large category of the same tag for a small one, and the reverse.
constexpr SizeCategory GetOtherCategory(SizeCategory category) {
  return static_cast<SizeCategory>(static_cast<int>(category) ^ 1);
}

// Values from kFirstStream on identify a StreamState.
enum class FreeListId : std::uint16_t {
  kNone,      // The block is not free.
  kUnmapped,  // Reserved addresses with no page mapped.
  kShared,    // Its last work has completed, so any stream can reuse it.
  kFirstStream,
};

// A position in one stream's work. It only increases, and 0 has always completed.
using SequenceNumber = std::uint64_t;
struct StreamPosition {
  FreeListId free_list_id = FreeListId::kShared;
  SequenceNumber sequence = 0;
};

// Index 0 is a sentinel that is never free. It precedes and follows every address range.
enum class BlockId : std::uint32_t { kNone };

struct Block {
  Address address = 0;
  std::size_t size = 0;
  union {
    SequenceNumber sequence = 0;  // While free: the last work that may access it.
    void* stream;                 // While allocated: the allocating stream.
  };
  BlockId previous{};  // The adjacent blocks by address.
  BlockId next{};
  BlockId left{};   // Children in a bin's tree. Allocated and unused records chain through `left`.
  BlockId right{};  // With `has_use_record`, the index of that record.
  FreeListId free_list_id = FreeListId::kNone;
  union {
    std::uint16_t bin = 0;  // While free.
    std::uint16_t client;   // While allocated.
  };
  SizeCategory category = SizeCategory::kSmall;
  bool is_remapped : 1 = false;     // At an alias address, in no address range.
  bool has_use_record : 1 = false;  // See StreamUseTracker.
  bool is_off_device : 1 = false;   // Allocated, but suspended or in host-backed pages.
  bool is_listed : 1 = false;       // Set only during Heap::ListRunsThrough.
  std::uint16_t padding = 0;        // While allocated: `size` minus the requested bytes.

  Address end() const { return address + size; }
  std::size_t requested() const { return size - padding; }
  StreamPosition position() const { return {free_list_id, sequence}; }
};
static_assert(sizeof(Block) == 48);

// Every block record, in one array and linked by index.
class BlockArray {
 public:
  BlockArray() : records_(1) {}

  Block& operator[](BlockId id) { return records_[static_cast<std::size_t>(id)]; }
  const Block& operator[](BlockId id) const { return records_[static_cast<std::size_t>(id)]; }

  std::size_t size() const { return records_.size(); }  // With the unused records.

  // Guarantees that the next New neither throws nor moves the records.
  void ReserveOne() {
    if (unused_ == BlockId::kNone) [[unlikely]] {
      AddUnusedRecord();
    }
  }

  // Returns an uninitialized record. May move the records, unless ReserveOne was called first.
  BlockId New() {
    ReserveOne();
    const BlockId id = unused_;
    unused_ = (*this)[id].left;
    return id;
  }

  void Delete(BlockId id) {
    (*this)[id].left = unused_;
    unused_ = id;
  }

 private:
  [[gnu::noinline]] void AddUnusedRecord() {
    // Doubling would cost too much host memory for each block.
    if (records_.size() == records_.capacity()) records_.reserve(records_.size() * 3 / 2 + 64);
    unused_ = static_cast<BlockId>(records_.size());
    records_.emplace_back();
  }

  std::vector<Block> records_;
  BlockId unused_ = BlockId::kNone;
};

}  // namespace millpond::internal
