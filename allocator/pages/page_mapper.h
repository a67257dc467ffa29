#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "allocator/driver/api.h"
#include "allocator/heap/free_block_snapshot.h"
#include "millpond/device.h"
#include "millpond/size.h"

namespace millpond::internal {

struct AliasMapping;

// One physical allocation at its primary address: a cuMemCreate handle or a cuMemAlloc segment.
struct Page : Extent {
  CUmemGenericAllocationHandle handle = 0;
  std::uint64_t serial = 0;  // Unlike `handle`, never reused within a pool. 0 unless created here.
  bool is_segment = false;
  SizeCategory category = SizeCategory::kDedicated;  // kDedicated for every segment.
  bool is_suspended = false;  // It has its addresses, but no handle and no mapping.
  bool was_in_use_at_capture = false;
  // `wait_cost` is valid if this is the index of the latest search for free pages.
  std::uint64_t search_index = 0;
  WaitCost wait_cost = kUnreachable;
  std::vector<AliasMapping*> aliases{};  // The alias mappings that include it.
};

// What can be read of a PageMapper without the mapping mutex.
struct MapperStatus {
  // Becomes false if the driver reports virtual memory and then rejects it, as vGPUs do.
  std::atomic<bool> has_virtual_memory = false;
  std::size_t granularity = 2 * kMiB;  // Constant once the mapper is constructed.
  std::atomic<std::uint64_t> memory_call_count = 0;
  std::atomic<std::size_t> reserved_address_bytes = 0;
};

// Makes and counts the driver's memory calls. Requires a DriverScope.
//
// An allocation returns false, with no side effect, if the driver is out of memory. A release never
// throws: if the driver rejects it, it stays queued and is retried before the next allocation.
class PageMapper {
 public:
  PageMapper(CUdevice device, Memory memory, MapperStatus& status);

  const MapperStatus& status() const { return status_; }

  // Throws kInvalidArgument if the device cannot export pages by file descriptor.
  std::size_t ReadExportGranularity();

  // For pages of SizeCategory::kOverflow. The second throws kInvalidArgument.
  bool ReportsHostPageSupport() const;
  void RequireHostPageSupport();

  bool ReserveAddresses(Extent& range, std::size_t alignment = 0);
  void FreeAddresses(Extent range);

  // Any block may later be exported or registered for RDMA, so a page has every capability that the
  // driver grants.
  bool CreatePage(Page& page);
  // The same, but throws if the page cannot be exported by file descriptor.
  bool CreateExportablePage(Page& page);
  bool AllocateSegment(Page& page, std::size_t exact_bytes);
  void DestroyPage(const Page& page);

  // Maps pages contiguously from `address`, and makes them accessible. May replace the handles of
  // pages that have never been mapped.
  bool MapPages(Address address, std::span<Page* const> pages);
  void UnmapPage(Extent mapping);

  // Later mappings are accessible to `peer`. Earlier ones need UpdateAccess.
  void AddPeer(CUdevice peer);
  void UpdateAccess(Extent mapping);

  // Throws if the driver rejects a queued release again.
  void RetryFailedReleases();

 private:
  bool CheckAllocation(CUresult result, const char* call);
  void QueueRelease(std::function<CUresult()> call);
  CUresult TryQueuedReleases();

  // Returns false if `properties_` requests no optional capability.
  bool DropOneCapability();
  CUresult TryMapPages(Address address, std::span<Page* const> pages, const char*& failed_call);
  bool RecreateWithoutRdma(std::span<Page* const> pages);

  CUresult TryCreateHostPage(Page& page);

  int ReadAttribute(int attribute) const;
  CUresult SetAccess(Extent mappings);

  Memory memory_;
  CUmemAllocationProp properties_{};
  std::uint64_t last_serial_ = 0;
  bool has_mapped_own_page_ = false;
  std::vector<CUmemAccessDesc> access_;
  MapperStatus& status_;
  std::deque<std::function<CUresult()>> queued_releases_;
};

}  // namespace millpond::internal
