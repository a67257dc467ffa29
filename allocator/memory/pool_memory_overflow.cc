// Host-backed pages for the requests that the device cannot serve.
#include "allocator/memory/pool_memory.h"

namespace millpond::internal {
namespace {

constexpr PageRelease kOverflowRelease{.bytes = kLargestRequest,
                                       .only_category = SizeCategory::kOverflow};

}  // namespace

void* PoolMemory::AllocateOverflow(const CacheMiss& device_miss, WaitCost max_wait_cost) {
  const MutexLock lock(mapping_mutex);
  CacheMiss miss{.stream = device_miss.stream,
                 .bytes = device_miss.bytes,
                 .category = SizeCategory::kOverflow};
  // A lowered option must also stop the reuse of the pages above it.
  while (cache_.overflow_bytes() <= options().host_overflow) {
    if (void* block = cache_.ReuseOverflowBlock(miss, max_wait_cost)) return block;
    if (!GrowOverflow(miss, max_wait_cost)) break;
  }
  return nullptr;
}

bool PoolMemory::GrowOverflow(const CacheMiss& miss, WaitCost max_wait_cost) {
  GrowthRange range =
      FindGrowthRange(miss.category, miss.aligned_bytes, &miss.stream, max_wait_cost);
  if (range.min_bytes > options().host_overflow - cache_.overflow_bytes()) return false;
  if (range.gap == BlockId::kNone) {
    const std::optional<Extent> addresses =
        pages_.AddRange(options().host_overflow, range.min_bytes);
    if (!addresses) return false;
    range.gap = cache_.AddUnmappedRange(miss.category, *addresses);
    range.gap_extent = *addresses;
  }
  const Extent extent{range.gap_extent.address, range.min_bytes};
  const std::size_t page_size = RoundUp(kOverflowPageBytes, granularity());
  std::vector<std::size_t> page_sizes(extent.size / page_size, page_size);
  if (extent.size % page_size != 0) page_sizes.push_back(extent.size % page_size);
  if (!pages_.MapNewPages(miss.category, extent.address, page_sizes)) return false;
  cache_.AddMemory(miss.category, range.gap, extent, FreeListId::kShared);
  return true;
}

bool PoolMemory::ReleaseOverflow(bool should_synchronize) {
  if (cache_.overflow_bytes() == 0) return false;
  std::size_t released_bytes = ReleasePages(kOverflowRelease);
  if (should_synchronize && cache_.overflow_bytes() > 0) {
    WaitForFrees(kOverflowRelease);
    SynchronizeContext();
    released_bytes += ReleasePages(kOverflowRelease);
  }
  return released_bytes > 0;
}

void PoolMemory::ReleaseOverflowInBackground() {
  const DriverScope scope(device_.context());
  PageRelease release = kOverflowRelease;
  release.is_automatic = true;
  ReleasePages(release);
  // This requests the context-wide event that the remaining frees may need.
  if (cache_.overflow_bytes() > 0) DeferPagesForRelease(0);
}

std::size_t PoolMemory::GetSufficientOverflowBytes(std::size_t request_bytes) {
  const DriverScope scope(device_.context());
  const MutexLock lock(mapping_mutex);
  const std::size_t bytes = cache_.overflow_bytes() + RoundUp(request_bytes, granularity());
  const bool would_help = bytes > options().host_overflow && bytes <= GetHostMemoryBytes() &&
                          (options().host_overflow > 0 || pages_.ReportsHostPageSupport());
  return would_help ? bytes : 0;
}

}  // namespace millpond::internal
