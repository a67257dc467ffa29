#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "allocator/heap/free_block_snapshot.h"
#include "allocator/pages/alias_table.h"
#include "allocator/pages/page_mapper.h"

namespace millpond::internal {

// How free pages could serve a request that fits in no free block.
struct RemapPlan {
  std::optional<AliasRange> existing_range;  // An alias mapping that has suitable pages already.
  std::vector<Page*> pages;                  // Otherwise, the pages to map.
  std::vector<Extent> extents;      // The primary addresses of either. Empty if there is no plan.
  std::size_t free_page_bytes = 0;  // Set if a new mapping was considered.
};

// A pool's address ranges, physical pages and alias mappings. It does not know which blocks are
// allocated: callers pass a snapshot of the free ones. Requires a DriverScope.
class PageHeap {
 public:
  PageHeap(CUdevice device, Memory memory, MapperStatus& status)
      : mapper_(device, memory, status), aliases_(mapper_) {}

  // Reserves `preferred_bytes` of addresses or, if the platform rejects that, at least `min_bytes`.
  std::optional<Extent> AddRange(std::size_t preferred_bytes, std::size_t min_bytes);
  void RemoveRange(Extent range);

  // Maps new pages contiguously from `address`. On failure it maps none.
  bool MapNewPages(SizeCategory category, Address address, std::span<const std::size_t> page_sizes);
  // Adds a cuMemAlloc or cuMemHostAlloc segment of `exact_bytes`, accounted as `size`.
  std::optional<Extent> AddSegment(std::size_t size, std::size_t exact_bytes);
  // Adds one page, in its own range, that can be exported and registered for RDMA.
  std::optional<Extent> AddExportablePage(std::size_t size);
  std::size_t ReadExportGranularity() { return mapper_.ReadExportGranularity(); }

  // Releases pages that no work can access, and removes them from every alias mapping.
  void ReleasePages(std::vector<Page*> pages);
  void ReleaseAll();
  void RetryFailedReleases() { mapper_.RetryFailedReleases(); }

  const Page& FindPage(Address primary_address) const {
    return std::prev(pages_.upper_bound(primary_address))->second;
  }
  bool HasSegments() const;
  // The largest page that has ever been mapped.
  std::size_t max_page_bytes() const { return max_page_bytes_; }
  // Returns the pages that lie entirely in free blocks of at most `max_wait_cost`, in address
  // order, and sets their `wait_cost`.
  std::vector<Page*> FindFreePages(const FreeBlockSnapshot& snapshot, WaitCost max_wait_cost);

  RemapPlan PlanRemap(const FreeBlockSnapshot& snapshot, std::size_t size, WaitCost max_wait_cost,
                      bool can_create_mapping);
  // Maps the plan's pages for a request of `size` bytes.
  std::optional<AliasRange> AddAlias(RemapPlan plan, std::size_t size);
  bool HasTooManyAliases(std::size_t reserved_bytes) const {
    return aliases_.ExceedsAddressBudget(reserved_bytes);
  }
  std::vector<AliasMapping*> ListOldAliases() { return aliases_.ListEvictionCandidates(); }
  void MarkAliasUsed(AliasMapping& mapping) { aliases_.MarkUsed(mapping); }
  void RemoveAlias(AliasMapping& mapping) { aliases_.Remove(mapping); }

  // Maps another process's pages contiguously, and returns the address.
  std::optional<Address> MapImportedPages(std::span<Page> pages);
  // Unmaps them if `address` is set, and releases their handles.
  void ReleaseImportedPages(std::span<const Page> pages, std::optional<Address> address);

  // In page_heap_suspend.cc.
  std::vector<Page*> ListPages(TagIndex tag);
  // Unmaps pages at all of their addresses, and releases their handles. No work may access them.
  void SuspendPages(std::span<Page* const> pages);
  // Maps new handles at the same addresses. On failure it maps none.
  bool ResumePages(std::span<Page* const> pages);
  std::size_t CountDedicatedBytes() const;

  bool ReportsHostPageSupport() const { return mapper_.ReportsHostPageSupport(); }
  void RequireHostPageSupport() { mapper_.RequireHostPageSupport(); }

  // Makes all present and future mappings accessible to `peer`.
  void AddPeer(CUdevice peer);

  // Sets `was_in_use_at_capture` on every page that is not in `free_pages`.
  void MarkInUseAtCapture(std::vector<Page*> free_pages);
  void ClearCaptureMarks();

 private:
  void ReleasePage(Page& page);

  PageMapper mapper_;
  AliasTable aliases_;
  std::map<Address, Page> pages_;
  std::map<Address, std::size_t> range_sizes_;
  std::map<Address, std::size_t> import_sizes_;
  std::size_t min_page_bytes_ = kMinPageBytes;  // Only a segment can be smaller.
  std::size_t max_page_bytes_ = 0;
  std::uint64_t search_index_ = 1;
};

// Returns free pages as ascending extents, with adjacent pages of one address range coalesced.
std::vector<Extent> CoalescePages(const FreeBlockSnapshot& snapshot, std::span<Page* const> pages);

}  // namespace millpond::internal
