// The pages of suspended tags.
#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_set.h"
#include "allocator/memory/pool_memory.h"

namespace millpond::internal {
namespace {

std::size_t SumPageSizes(std::span<Page* const> pages) {
  std::size_t bytes = 0;
  for (const Page* page : pages) bytes += page->size;
  return bytes;
}

}  // namespace

// The mutex orders this after a release in progress.
void PoolMemory::SetSuspended(TagIndex tag, bool is_suspended) {
  const MutexLock lock(mapping_mutex);
  cache_.SetSuspended(tag, is_suspended);
}

std::size_t PoolMemory::ReleaseUnusedPages(TagIndex tag) {
  const MutexLock lock(mapping_mutex);
  ClearObsoleteCaptureMarks();
  std::size_t released_bytes = 0;
  for (const SizeCategory category : GetCategories(tag)) {
    PageRelease release{.bytes = kLargestRequest, .is_automatic = true};
    released_bytes += ReleaseCategory(category, release, PollReason::kAutomaticRelease);
    release.selects_suspended_pages = true;
    ReleaseCategory(category, release, PollReason::kAutomaticRelease);
  }
  std::vector<AliasMapping*> mappings;
  absl::flat_hash_set<const AliasMapping*> listed_mappings;
  for (const Page* page : pages_.ListPages(tag)) {
    for (AliasMapping* mapping : page->aliases) {
      if (listed_mappings.insert(mapping).second) mappings.push_back(mapping);
    }
  }
  cache_.FilterUnusedAliases(mappings);
  for (AliasMapping* mapping : mappings) pages_.RemoveAlias(*mapping);
  return released_bytes;
}

PoolMemory::SuspendedPages PoolMemory::SuspendPages(TagIndex tag) {
  const MutexLock lock(mapping_mutex);
  SuspendedPages result;
  absl::flat_hash_set<const Page*> exported_pages;
  for (const Extent& extent : cache_.ListExportedExtents(tag)) {
    for (Address address = extent.address; address < extent.end();) {
      const Page& page = pages_.FindPage(address);
      if (exported_pages.insert(&page).second) result.exported_bytes += page.size;
      address = page.end();
    }
  }
  std::vector<Page*> pages = pages_.ListPages(tag);
  std::erase_if(
      pages, [&](const Page* page) { return page->is_suspended || exported_pages.contains(page); });
  pages_.SuspendPages(pages);
  cache_.AccountSuspendedPages(tag, pages, /*is_suspended=*/true);
  result.released_bytes = SumPageSizes(pages);
  device_.RemoveReservedBytes(result.released_bytes);
  is_small_category_exhausted_ = false;
  return result;
}

std::optional<PoolMemory::ResumeFailure> PoolMemory::ResumePages(std::span<const TagIndex> tags) {
  const MutexLock lock(mapping_mutex);
  std::vector<Page*> pages;
  for (const TagIndex tag : tags) {
    std::ranges::copy_if(pages_.ListPages(tag), std::back_inserter(pages), &Page::is_suspended);
  }
  const std::size_t bytes = SumPageSizes(pages);
  const std::size_t missing_bytes = SaturatingSubtract(bytes, ReadBudget().available_to_pool);
  if (missing_bytes > 0 || !pages_.ResumePages(pages)) {
    return ResumeFailure{bytes, std::max<std::size_t>(missing_bytes, 1)};
  }
  device_.AddReservedBytes(bytes);
  for (const TagIndex tag : tags) cache_.AccountSuspendedPages(tag, pages, /*is_suspended=*/false);
  return std::nullopt;
}

void PoolMemory::RetryFailedReleases() {
  const MutexLock lock(mapping_mutex);
  pages_.RetryFailedReleases();
}

std::size_t PoolMemory::CountDedicatedBytes() {
  const MutexLock lock(mapping_mutex);
  return pages_.CountDedicatedBytes();
}

}  // namespace millpond::internal
