// Defragmentation without copying.
//
// A request that fits in no free block is served from the free pages of several, mapped
// contiguously at a second address: an alias mapping. The pages keep their primary mapping, which
// is not used until the block is freed. The heap's layout is therefore unchanged, a repeating job
// selects the same pages again, and the cached alias mapping serves it with no driver call.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "allocator/pages/page_mapper.h"

namespace millpond::internal {

struct AliasMapping : Extent {
  std::vector<Page*> pages;  // Null where a page has been released.
  std::vector<Address> addresses;
  std::list<AliasMapping>::iterator position;  // In AliasTable's list.
  std::vector<std::size_t> cached_sizes;       // The keys under which it may have cached ranges.

  // A free updates these, so CentralCache's lock guards them.
  int allocated_block_count = 0;
  absl::flat_hash_map<FreeListId, SequenceNumber> last_sequences;
};

// Consecutive pages of one alias mapping.
struct AliasRange {
  AliasMapping* mapping = nullptr;
  Address address = 0;
  std::span<Page* const> pages;
  std::vector<Extent> primary_extents;  // The same pages at their primary addresses, ascending.
};

class AliasTable {
 public:
  explicit AliasTable(PageMapper& mapper) : mapper_(mapper) {}

  // A repeating job needs the same ranges again, so caching them by size avoids FindRange.
  const AliasRange& CacheRange(std::size_t size, AliasRange range);
  const AliasRange* FindCachedRange(std::size_t size, const FreeBlockSnapshot& snapshot);

  // Returns the range with the lowest wait cost, then the smallest, among the pages that
  // search `search_index` found free. It examines only the recently used mappings.
  std::optional<AliasRange> FindRange(std::uint64_t search_index, std::size_t size);

  std::optional<AliasRange> Add(std::vector<Page*> pages);
  void UpdateAllAccess();

  // Unmaps pages from every alias mapping, before they are released.
  void UnmapPages(std::span<Page* const> pages);

  bool ExceedsAddressBudget(std::size_t reserved_bytes) const;
  // The least recently used ones, oldest first.
  std::vector<AliasMapping*> ListEvictionCandidates();
  void MarkUsed(AliasMapping& mapping);
  void Remove(AliasMapping& mapping);
  void RemoveAll();

 private:
  void EraseCachedRanges(AliasMapping& mapping);

  PageMapper& mapper_;
  std::list<AliasMapping> mappings_;  // Most recently used first.
  absl::flat_hash_map<std::size_t, std::deque<AliasRange>> cached_ranges_;
  std::size_t bytes_ = 0;
};

}  // namespace millpond::internal
