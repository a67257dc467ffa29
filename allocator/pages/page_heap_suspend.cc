// Releasing and recreating the physical memory of pages whose addresses stay in use.
#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "allocator/pages/page_heap.h"

namespace millpond::internal {
namespace {

struct PageMapping {
  Address address = 0;
  Page* page = nullptr;
};

// Returns each page at its primary address, and at every alias address.
std::vector<PageMapping> ListPageMappings(std::span<Page* const> pages) {
  std::vector<PageMapping> mappings;
  absl::flat_hash_set<const AliasMapping*> visited_aliases;
  const absl::flat_hash_set<const Page*> selected_pages(pages.begin(), pages.end());
  for (Page* page : pages) {
    mappings.push_back({page->address, page});
    for (const AliasMapping* alias : page->aliases) {
      if (!visited_aliases.insert(alias).second) continue;
      for (std::size_t i = 0; i < alias->pages.size(); ++i) {
        if (!selected_pages.contains(alias->pages[i])) continue;
        mappings.push_back({alias->addresses[i], alias->pages[i]});
      }
    }
  }
  return mappings;
}

}  // namespace

std::vector<Page*> PageHeap::ListPages(TagIndex tag) {
  std::vector<Page*> pages;
  for (auto& [address, page] : pages_) {
    if (GetTag(page.category) == tag) pages.push_back(&page);
  }
  return pages;
}

std::size_t PageHeap::CountDedicatedBytes() const {
  std::size_t bytes = 0;
  for (const auto& [address, page] : pages_) {
    if (page.category == SizeCategory::kDedicated) bytes += page.size;
  }
  return bytes;
}

void PageHeap::SuspendPages(std::span<Page* const> pages) {
  for (const auto& [address, page] : ListPageMappings(pages))
    mapper_.UnmapPage({address, page->size});
  for (Page* page : pages) {
    mapper_.DestroyPage(*page);
    page->is_suspended = true;
  }
}

bool PageHeap::ResumePages(std::span<Page* const> pages) {
  const std::vector<PageMapping> mappings = ListPageMappings(pages);
  std::size_t created_count = 0;
  std::size_t mapped_count = 0;
  absl::Cleanup roll_back = [&] {
    for (const auto& [address, page] : std::span(mappings).first(mapped_count)) {
      mapper_.UnmapPage({address, page->size});
    }
    for (const Page* page : pages.first(created_count)) mapper_.DestroyPage(*page);
  };
  for (; created_count < pages.size(); ++created_count) {
    if (!mapper_.CreatePage(*pages[created_count])) return false;
  }
  for (; mapped_count < mappings.size(); ++mapped_count) {
    const PageMapping& mapping = mappings[mapped_count];
    if (!mapper_.MapPages(mapping.address, std::array{mapping.page})) return false;
  }
  std::move(roll_back).Cancel();
  for (Page* page : pages) page->is_suspended = false;
  return true;
}

}  // namespace millpond::internal
