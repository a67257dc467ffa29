// Releasing pages to the driver.
#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>
#include <utility>

#include "allocator/memory/pool_memory.h"

namespace millpond::internal {
namespace {

bool CanRelease(const Page& page, const PageRelease& release) {
  if (page.is_suspended != release.selects_suspended_pages) return false;
  // Freeing a segment synchronizes the device, which would invalidate a capture.
  if (page.is_segment && (release.is_capturing || release.is_automatic)) return false;
  if (page.size < release.min_page_bytes) return false;
  return !page.was_in_use_at_capture || !release.is_automatic;
}

// Prefers the lowest wait cost, and then the highest address, which keeps low addresses contiguous.
std::vector<Page*> SelectPagesToRelease(PageHeap& page_heap, const FreeBlockSnapshot& snapshot,
                                        WaitCost max_wait_cost, const PageRelease& release,
                                        std::size_t bytes) {
  std::vector<Page*> pages = page_heap.FindFreePages(snapshot, max_wait_cost);
  std::erase_if(pages, [&](const Page* page) { return !CanRelease(*page, release); });
  std::ranges::sort(pages, {},
                    [](const Page* page) { return std::pair(page->wait_cost, ~page->address); });
  std::size_t count = 0;
  for (; count < pages.size() && bytes > 0; ++count) {
    bytes = SaturatingSubtract(bytes, pages[count]->size);
  }
  pages.resize(count);
  return pages;
}

}  // namespace

std::vector<SizeCategory> PoolMemory::ListCategories(const PageRelease& release) {
  if (release.only_category) return {*release.only_category};
  std::vector<SizeCategory> categories = cache_.ListDeviceCategories();
  std::erase(categories, release.excluded_category);
  return categories;
}

std::size_t PoolMemory::ReleaseCategory(SizeCategory category, const PageRelease& release,
                                        PollReason reason) {
  std::vector<Page*> pages;
  std::vector<Extent> extents;
  const std::vector<BlockId> taken = cache_.TakeForRelease(
      category, release.bytes, reason,
      [&](const FreeBlockSnapshot& snapshot, std::size_t bytes)
          ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
            pages = SelectPagesToRelease(pages_, snapshot, kNoWait, release, bytes);
            return extents = CoalescePages(snapshot, pages);
          });
  if (pages.empty()) return 0;
  std::vector<bool> is_segment;
  is_segment.reserve(extents.size());
  for (const Extent& extent : extents) {
    is_segment.push_back(pages_.FindPage(extent.address).is_segment);
  }
  pages_.ReleasePages(std::move(pages));
  std::size_t released_bytes = 0;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    if (const auto empty_range =
            cache_.RemoveMemory(taken[i], is_segment[i], release.selects_suspended_pages)) {
      pages_.RemoveRange(*empty_range);
    }
    released_bytes += extents[i].size;
  }
  if (category != SizeCategory::kOverflow && !release.selects_suspended_pages) {
    device_.RemoveReservedBytes(released_bytes);
  }
  is_small_category_exhausted_ = false;
  return released_bytes;
}

std::size_t PoolMemory::ReleasePages(const PageRelease& release) {
  const MutexLock lock(mapping_mutex);
  const NoCaptureScope no_capture(device_.captures());
  if (is_closed_) return 0;
  if (release.is_automatic) ClearObsoleteCaptureMarks();
  const PollReason reason =
      release.is_automatic ? PollReason::kAutomaticRelease : PollReason::kRelease;
  PageRelease remaining = release;
  remaining.is_capturing = release.is_capturing || !no_capture;
  std::size_t released_bytes = 0;
  for (const SizeCategory category : ListCategories(release)) {
    remaining.bytes = SaturatingSubtract(release.bytes, released_bytes);
    if (remaining.bytes > 0) released_bytes += ReleaseCategory(category, remaining, reason);
  }
  pages_.RetryFailedReleases();
  return released_bytes;
}

bool PoolMemory::ReleaseLargePages(SizeCategory category, std::size_t min_page_bytes) {
  if (pages_.max_page_bytes() < min_page_bytes) return false;
  ClearObsoleteCaptureMarks();
  const PageRelease release{.bytes = cache_.reserved_bytes() / kReplacedBytesDivisor,
                            .is_automatic = true,
                            .min_page_bytes = min_page_bytes};
  return ReleaseCategory(category, release, PollReason::kMissAboveTarget) > 0;
}

bool PoolMemory::WaitForFrees(const PageRelease& release) {
  const PageRelease allowed{.is_capturing =
                                release.is_capturing || device_.captures().MayBeCapturing()};
  CentralCache::HostWait wait;
  {
    const MutexLock lock(mapping_mutex);
    if (is_closed_) return false;
    wait = cache_.PlanHostWait(
        ListCategories(release), release.bytes,
        [&](const FreeBlockSnapshot& snapshot, std::size_t bytes)
            ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
              return CoalescePages(snapshot, SelectPagesToRelease(pages_, snapshot, kEventAfterFree,
                                                                  allowed, bytes));
            });
  }
  // An event may be recorded again meanwhile, so the next release queries what has completed.
  for (CUevent event : wait.events) Check(Cuda().EventSynchronize(event), "cuEventSynchronize");
  return wait.has_releasable_bytes;
}

bool PoolMemory::DeferPagesForRelease(std::size_t bytes) {
  const auto select = [this](const FreeBlockSnapshot& snapshot,
                             std::size_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
    // One extent per page, so that a miss in the meantime takes back only what it needs.
    std::vector<Extent> extents;
    for (const Page* page :
         SelectPagesToRelease(pages_, snapshot, kUnreachable, {.is_automatic = true}, size)) {
      extents.push_back(*page);
    }
    std::ranges::sort(extents, {}, &Extent::address);
    return extents;
  };
  const MutexLock lock(mapping_mutex);
  return !is_closed_ && cache_.DeferForRelease(bytes, select);
}

std::size_t PoolMemory::ReleaseInBackground(std::size_t bytes) {
  const DriverScope scope(device_.context());
  const auto deadline = std::chrono::steady_clock::now() + kBackgroundReleaseTimeout;
  const std::size_t preallocate_bytes = GetOptions().preallocate;
  std::size_t released_bytes = 0;
  while (true) {
    const std::size_t kept_bytes = std::max(preallocate_bytes, cache_.GetUsage().allocated_bytes);
    const std::size_t missing_bytes =
        std::min(SaturatingSubtract(bytes, released_bytes),
                 SaturatingSubtract(cache_.reserved_bytes(), kept_bytes));
    if (missing_bytes == 0) break;
    const std::size_t round_bytes = ReleasePages({.bytes = missing_bytes, .is_automatic = true});
    released_bytes += round_bytes;
    if (round_bytes >= missing_bytes || std::chrono::steady_clock::now() > deadline ||
        !DeferPagesForRelease(missing_bytes - round_bytes)) {
      break;
    }
    std::this_thread::sleep_for(kBackgroundPollInterval);
  }
  if (released_bytes > 0) cache_.ResetPeakDemand();
  DeliverEvents();
  return released_bytes;
}

std::size_t PoolMemory::CountFreePageBytes(const PageRelease& release, WaitCost max_wait_cost) {
  std::size_t bytes = 0;
  for (const SizeCategory category : ListCategories(release)) {
    for (const Page* page :
         pages_.FindFreePages(cache_.GetReclaimableBlocks(category), max_wait_cost)) {
      if (CanRelease(*page, release)) bytes += page->size;
    }
  }
  return bytes;
}

std::size_t PoolMemory::CountReleasableBytes(bool is_automatic) {
  const MutexLock lock(mapping_mutex);
  if (is_automatic) ClearObsoleteCaptureMarks();
  return CountFreePageBytes({.is_automatic = is_automatic}, kUnreachable) +
         cache_.CountAwaitableBytes();
}

AvailableMemory PoolMemory::ReadAvailableMemory() {
  const DriverScope scope(device_.context());
  const MutexLock lock(mapping_mutex);
  const MemoryBudget budget = ReadBudget();
  // An open capture rules out the waits that would make the other pages releasable.
  const bool is_capturing = device_.captures().HasKnownCapture();
  const std::size_t free_page_bytes =
      CountFreePageBytes({.is_capturing = is_capturing}, is_capturing ? kNoWait : kUnreachable);
  const std::size_t excess_bytes =
      SaturatingSubtract(cache_.reserved_bytes(), budget.max_reserved_bytes);
  const std::size_t growth_bytes = RoundDown(budget.available_to_pool, granularity());
  return {
      .growth_bytes = growth_bytes,
      .headroom_bytes = growth_bytes - RoundDown(budget.available_without_headroom, granularity()),
      .free_page_bytes =
          RoundDown(SaturatingSubtract(free_page_bytes, excess_bytes), granularity())};
}

std::vector<BlockInfo> PoolMemory::ListPinningBlocks(std::size_t max_count) {
  const MutexLock lock(mapping_mutex);
  return cache_.ListPinningBlocks(
      max_count, [this](Address address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
        return pages_.FindPage(address).address == address;
      });
}

void PoolMemory::MarkPagesInUseAtCapture() {
  const MutexLock lock(mapping_mutex);
  const std::uint64_t allocation_count = cache_.GetUsage().allocation_count;
  if (std::exchange(allocation_count_at_capture_, allocation_count) == allocation_count) return;
  std::vector<Page*> free_pages;
  for (const SizeCategory category : cache_.ListAllCategories()) {
    std::ranges::copy(pages_.FindFreePages(cache_.GetFreeBlocks(category), kUnreachable),
                      std::back_inserter(free_pages));
  }
  pages_.MarkInUseAtCapture(std::move(free_pages));
}

void PoolMemory::ClearObsoleteCaptureMarks() {
  if (device_.captures().HasLiveGraphs()) return;
  pages_.ClearCaptureMarks();
  allocation_count_at_capture_ = 0;
}

std::vector<void*> PoolMemory::ListAllocatedInSegments() {
  const MutexLock lock(mapping_mutex);
  std::vector<void*> pointers;
  for (const BlockInfo& block : cache_.GetSnapshot().blocks) {
    if (block.state == BlockState::kLive && !block.is_stitched &&
        pages_.FindPage(block.address).is_segment) {
      pointers.push_back(reinterpret_cast<void*>(block.address));
    }
  }
  return pointers;
}

bool PoolMemory::HasSegments() {
  const MutexLock lock(mapping_mutex);
  return pages_.HasSegments();
}

bool PoolMemory::Close() {
  const NoCaptureScope no_capture(device_.captures());
  if (cache_.IsAnyBlockRetainedByGraph()) return false;
  if (cache_.reserved_bytes() + cache_.overflow_bytes() > 0) {
    if (!no_capture) return false;
    Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");
  }
  const MutexLock lock(mapping_mutex);
  is_closed_ = true;
  pages_.ReleaseAll();
  device_.RemoveReservedBytes(cache_.reserved_bytes());
  pages_.RetryFailedReleases();
  return true;
}

}  // namespace millpond::internal
