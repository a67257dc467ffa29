#include "allocator/pages/alias_table.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/policy/tuning.h"

namespace millpond::internal {

const AliasRange& AliasTable::CacheRange(std::size_t size, AliasRange range) {
  if (cached_ranges_.size() == kMaxCachedAliasSizeCount) cached_ranges_.clear();
  std::deque<AliasRange>& ranges = cached_ranges_[size];
  if (ranges.size() == kMaxCachedRangesPerSize) ranges.pop_front();
  std::vector<std::size_t>& sizes = range.mapping->cached_sizes;
  if (std::ranges::count(sizes, size) == 0) {
    std::erase_if(sizes, [this](std::size_t key) { return !cached_ranges_.contains(key); });
    sizes.push_back(size);
  }
  return ranges.emplace_back(std::move(range));
}

void AliasTable::EraseCachedRanges(AliasMapping& mapping) {
  for (const std::size_t size : std::exchange(mapping.cached_sizes, {})) {
    if (const auto entry = cached_ranges_.find(size); entry != cached_ranges_.end()) {
      std::erase_if(entry->second,
                    [&](const AliasRange& range) { return range.mapping == &mapping; });
    }
  }
}

void AliasTable::MarkUsed(AliasMapping& mapping) {
  mappings_.splice(mappings_.begin(), mappings_, mapping.position);
}

const AliasRange* AliasTable::FindCachedRange(std::size_t size, const FreeBlockSnapshot& snapshot) {
  const auto entry = cached_ranges_.find(size);
  if (entry == cached_ranges_.end()) return nullptr;
  for (const AliasRange& range : entry->second) {
    if (std::ranges::all_of(range.primary_extents,
                            [&](Extent extent) { return snapshot.IsFreeWithoutWait(extent); })) {
      MarkUsed(*range.mapping);
      return &range;
    }
  }
  return nullptr;
}

std::optional<AliasRange> AliasTable::FindRange(std::uint64_t search_index, std::size_t size) {
  std::optional<AliasRange> best;
  std::pair<WaitCost, std::size_t> best_cost{kUnreachable, 0};
  std::size_t examined_count = 0;
  for (AliasMapping& mapping : mappings_) {
    if (examined_count++ > kMaxSearchedAliasPageCount) break;
    if (mapping.size < size) continue;
    examined_count += mapping.pages.size();
    std::size_t first = 0;
    std::size_t bytes = 0;
    for (std::size_t last = 0; last < mapping.pages.size(); ++last) {
      const Page* page = mapping.pages[last];
      if (page == nullptr || page->search_index != search_index) {
        first = last + 1;
        bytes = 0;
        continue;
      }
      bytes += page->size;
      while (bytes - mapping.pages[first]->size >= size) bytes -= mapping.pages[first++]->size;
      if (bytes < size || std::pair(kNoWait, bytes) >= best_cost) continue;

      const auto range = std::span(mapping.pages).subspan(first, last + 1 - first);
      const std::pair cost(std::ranges::max(range, {}, &Page::wait_cost)->wait_cost, bytes);
      if (cost < best_cost) {
        best_cost = cost;
        best = AliasRange{&mapping, mapping.addresses[first], range};
      }
    }
  }
  if (best) MarkUsed(*best->mapping);
  return best;
}

std::optional<AliasRange> AliasTable::Add(std::vector<Page*> pages) {
  AliasMapping mapping;
  for (const Page* page : pages) mapping.size += page->size;
  if (!mapper_.ReserveAddresses(mapping)) return std::nullopt;
  absl::Cleanup free_addresses = [&] { mapper_.FreeAddresses(mapping); };
  if (!mapper_.MapPages(mapping.address, pages)) return std::nullopt;
  std::move(free_addresses).Cancel();

  Address next = mapping.address;
  for (const Page* page : pages)
    mapping.addresses.push_back(std::exchange(next, next + page->size));
  mapping.pages = std::move(pages);
  bytes_ += mapping.size;
  AliasMapping& added = mappings_.emplace_front(std::move(mapping));
  added.position = mappings_.begin();
  for (Page* page : added.pages) page->aliases.push_back(&added);
  return AliasRange{&added, added.address, added.pages};
}

void AliasTable::UpdateAllAccess() {
  for (const AliasMapping& mapping : mappings_) {
    for (std::size_t i = 0; i < mapping.pages.size(); ++i) {
      if (mapping.pages[i] != nullptr && !mapping.pages[i]->is_suspended)
        mapper_.UpdateAccess({mapping.addresses[i], mapping.pages[i]->size});
    }
  }
}

void AliasTable::UnmapPages(std::span<Page* const> pages) {
  for (Page* page : pages) {
    for (AliasMapping* mapping : std::exchange(page->aliases, {})) {
      EraseCachedRanges(*mapping);
      const auto entry = std::ranges::find(mapping->pages, page);
      if (!page->is_suspended)
        mapper_.UnmapPage({mapping->addresses[entry - mapping->pages.begin()], page->size});
      *entry = nullptr;
      if (std::ranges::all_of(mapping->pages, std::logical_not())) Remove(*mapping);
    }
  }
}

bool AliasTable::ExceedsAddressBudget(std::size_t reserved_bytes) const {
  return bytes_ > reserved_bytes * kAliasBytesPerReservedByte;
}

std::vector<AliasMapping*> AliasTable::ListEvictionCandidates() {
  std::vector<AliasMapping*> mappings;
  for (auto it = mappings_.rbegin();
       it != mappings_.rend() && mappings.size() < kMaxEvictionCandidateCount; ++it) {
    mappings.push_back(&*it);
  }
  return mappings;
}

void AliasTable::Remove(AliasMapping& mapping) {
  EraseCachedRanges(mapping);
  for (std::size_t i = 0; i < mapping.pages.size(); ++i) {
    if (mapping.pages[i] == nullptr) continue;
    if (!mapping.pages[i]->is_suspended)
      mapper_.UnmapPage({mapping.addresses[i], mapping.pages[i]->size});
    std::erase(mapping.pages[i]->aliases, &mapping);
  }
  mapper_.FreeAddresses(mapping);
  bytes_ -= mapping.size;
  mappings_.erase(mapping.position);
}

void AliasTable::RemoveAll() {
  while (!mappings_.empty()) Remove(mappings_.front());
}

}  // namespace millpond::internal
