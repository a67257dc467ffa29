#include "allocator/pages/page_heap.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/pages/page_selection.h"

namespace millpond::internal {

std::optional<Extent> PageHeap::AddRange(std::size_t preferred_bytes, std::size_t min_bytes) {
  while (mapper_.status().has_virtual_memory) {
    Extent range{.size =
                     RoundUp(std::max(preferred_bytes, min_bytes), mapper_.status().granularity)};
    if (mapper_.ReserveAddresses(range)) {
      range_sizes_[range.address] = range.size;
      return range;
    }
    if (preferred_bytes <= min_bytes) break;
    preferred_bytes /= 2;
  }
  return std::nullopt;
}

void PageHeap::RemoveRange(Extent range) {
  if (range_sizes_.erase(range.address) != 0) mapper_.FreeAddresses(range);
}

bool PageHeap::MapNewPages(SizeCategory category, Address address,
                           std::span<const std::size_t> page_sizes) {
  std::vector<Page*> created;
  absl::Cleanup roll_back = [&] {
    for (const Page* page : created) {
      mapper_.DestroyPage(*page);
      pages_.erase(Address{page->address});
    }
  };
  created.reserve(page_sizes.size());
  Address next = address;
  for (const std::size_t size : page_sizes) {
    Page page{{next, size}};
    page.category = category;
    if (!mapper_.CreatePage(page)) return false;
    created.push_back(&(pages_[next] = page));
    next = page.end();
  }
  if (!mapper_.MapPages(address, created)) return false;
  std::move(roll_back).Cancel();
  max_page_bytes_ = std::max(max_page_bytes_, std::ranges::max(page_sizes));
  return true;
}

std::optional<Extent> PageHeap::AddSegment(std::size_t size, std::size_t exact_bytes) {
  min_page_bytes_ = std::min(min_page_bytes_, size);
  Page page{{.size = size}};
  if (!mapper_.AllocateSegment(page, exact_bytes)) return std::nullopt;
  return pages_[page.address] = page;
}

std::optional<Extent> PageHeap::AddExportablePage(std::size_t size) {
  Page page{{.size = size}};
  if (!mapper_.ReserveAddresses(page, ReadExportGranularity())) return std::nullopt;
  absl::Cleanup free_addresses = [&] { mapper_.FreeAddresses(page); };
  if (!mapper_.CreateExportablePage(page)) return std::nullopt;
  absl::Cleanup destroy_page = [&] { mapper_.DestroyPage(page); };
  if (!mapper_.MapPages(page.address, std::array{&page})) return std::nullopt;
  std::move(destroy_page).Cancel();
  std::move(free_addresses).Cancel();
  range_sizes_[page.address] = size;
  return pages_[page.address] = page;
}

void PageHeap::ReleasePage(Page& page) {
  if (!page.is_segment && !page.is_suspended) mapper_.UnmapPage(page);
  if (!page.is_suspended) mapper_.DestroyPage(page);
  pages_.erase(Address{page.address});
}

void PageHeap::ReleasePages(std::vector<Page*> pages) {
  aliases_.UnmapPages(pages);
  std::ranges::sort(pages, {}, &Page::address);
  for (Page* page : pages) ReleasePage(*page);
}

void PageHeap::ReleaseAll() {
  aliases_.RemoveAll();
  while (!pages_.empty()) ReleasePage(pages_.begin()->second);
  while (!range_sizes_.empty()) {
    RemoveRange({range_sizes_.begin()->first, range_sizes_.begin()->second});
  }
}

bool PageHeap::HasSegments() const {
  return std::ranges::any_of(pages_, [](const auto& entry) { return entry.second.is_segment; });
}

std::vector<Page*> PageHeap::FindFreePages(const FreeBlockSnapshot& snapshot,
                                           WaitCost max_wait_cost) {
  ++search_index_;
  std::vector<Page*> free_pages;
  auto block = snapshot.blocks().begin();
  for (const Extent& run : snapshot.FindRuns(max_wait_cost)) {
    if (run.size < min_page_bytes_) continue;
    for (auto it = pages_.lower_bound(run.address);
         it != pages_.end() && it->second.end() <= run.end(); ++it) {
      Page& page = it->second;
      page.search_index = search_index_;
      while (block->end() <= page.address) ++block;
      page.wait_cost = block->wait_cost;
      while (block->end() < page.end()) {
        page.wait_cost = std::max(page.wait_cost, (++block)->wait_cost);
      }
      free_pages.push_back(&page);
    }
  }
  return free_pages;
}

RemapPlan PageHeap::PlanRemap(const FreeBlockSnapshot& snapshot, std::size_t size,
                              WaitCost max_wait_cost, bool can_create_mapping) {
  const auto reuse = [](const AliasRange& range) {
    return RemapPlan{.existing_range = AliasRange{range.mapping, range.address},
                     .extents = range.primary_extents};
  };
  if (const AliasRange* range = aliases_.FindCachedRange(size, snapshot)) return reuse(*range);
  std::vector<Page*> free_pages = FindFreePages(snapshot, max_wait_cost);
  std::size_t free_page_bytes = 0;
  for (const Page* page : free_pages) free_page_bytes += page->is_segment ? 0 : page->size;
  if (free_page_bytes < size) return {.free_page_bytes = can_create_mapping ? free_page_bytes : 0};
  if (std::optional<AliasRange> range = aliases_.FindRange(search_index_, size)) {
    range->primary_extents = CoalescePages(snapshot, range->pages);
    return reuse(aliases_.CacheRange(size, *std::move(range)));
  }

  RemapPlan plan;
  if (!can_create_mapping) return plan;
  std::erase_if(free_pages, [](const Page* page) { return page->is_segment; });
  plan.free_page_bytes = free_page_bytes;
  plan.pages = SelectPagesForAlias(std::move(free_pages), size);
  plan.extents = CoalescePages(snapshot, plan.pages);
  return plan;
}

std::optional<AliasRange> PageHeap::AddAlias(RemapPlan plan, std::size_t size) {
  std::optional<AliasRange> range = aliases_.Add(std::move(plan.pages));
  if (range)
    aliases_.CacheRange(size,
                        {range->mapping, range->address, range->pages, std::move(plan.extents)});
  return range;
}

std::optional<Address> PageHeap::MapImportedPages(std::span<Page> pages) {
  Extent range;
  std::vector<Page*> page_pointers;
  for (Page& page : pages) {
    page_pointers.push_back(&page);
    range.size += page.size;
  }
  if (!mapper_.ReserveAddresses(range)) return std::nullopt;
  absl::Cleanup free_addresses = [&] { mapper_.FreeAddresses(range); };
  if (!mapper_.MapPages(range.address, page_pointers)) return std::nullopt;
  std::move(free_addresses).Cancel();
  import_sizes_[range.address] = range.size;
  return range.address;
}

void PageHeap::ReleaseImportedPages(std::span<const Page> pages, std::optional<Address> address) {
  std::size_t offset = 0;
  for (const Page& page : pages) {
    if (address) mapper_.UnmapPage({*address + offset, page.size});
    mapper_.DestroyPage(page);
    offset += page.size;
  }
  if (!address) return;
  import_sizes_.erase(*address);
  mapper_.FreeAddresses({*address, offset});
}

void PageHeap::AddPeer(CUdevice peer) {
  mapper_.AddPeer(peer);
  for (const auto& [address, page] : pages_) {
    if (!page.is_segment && !page.is_suspended) mapper_.UpdateAccess(page);
  }
  aliases_.UpdateAllAccess();
  for (const auto& [address, size] : import_sizes_) mapper_.UpdateAccess({address, size});
}

void PageHeap::MarkInUseAtCapture(std::vector<Page*> free_pages) {
  std::erase_if(free_pages, [](const Page* page) { return page->was_in_use_at_capture; });
  for (auto& [address, page] : pages_) page.was_in_use_at_capture = true;
  for (Page* page : free_pages) page->was_in_use_at_capture = false;
}

void PageHeap::ClearCaptureMarks() {
  for (auto& [address, page] : pages_) page.was_in_use_at_capture = false;
}

std::vector<Extent> CoalescePages(const FreeBlockSnapshot& snapshot, std::span<Page* const> pages) {
  std::vector<Page*> sorted(pages.begin(), pages.end());
  std::ranges::sort(sorted, {}, &Page::address);
  std::vector<Extent> extents;
  for (const Page* page : sorted) {
    const FreeBlock& block = snapshot.FindOverlapping(*page).front();
    const bool starts_range = block.starts_range && block.address == page->address;
    if (!extents.empty() && extents.back().end() == page->address && !starts_range) {
      extents.back().size += page->size;
    } else {
      extents.push_back(*page);
    }
  }
  return extents;
}

}  // namespace millpond::internal
