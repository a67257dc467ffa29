#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "allocator/cache/central_cache.h"
#include "allocator/diagnostics/failure_history.h"
#include "allocator/memory/device_state.h"
#include "allocator/memory/option_state.h"
#include "allocator/pages/page_heap.h"
#include "allocator/policy/growth_policy.h"
#include "allocator/policy/memory_budget.h"

namespace millpond::internal {

struct PageRelease {
  std::size_t bytes = 0;
  // The default is every category that is in device memory.
  std::optional<SizeCategory> only_category = std::nullopt;
  std::optional<SizeCategory> excluded_category = std::nullopt;
  bool selects_suspended_pages = false;  // Instead of mapped ones.
  bool is_capturing = false;             // The caller's stream is in a graph capture.
  bool is_automatic = false;  // The program did not request it, so it must affect no graph.
  std::size_t min_page_bytes = 0;
};

// Moves memory between the driver and a pool's CentralCache. It executes the decisions of SlowPath,
// Reclaimer and IdleReleaser, and holds the cache's lock across no memory call. Methods that call
// the driver require a DriverScope.
class PoolMemory {
 public:
  PoolMemory(DeviceState& device, CentralCache& cache, EventDispatcher& events);

  // One per device, held across memory calls so that a budget stays valid while it is used. It is
  // acquired before the cache's lock. No hit takes it and no callback runs under it. The only
  // call that waits for the device under it is the cuMemFree of a segment.
  Mutex& mapping_mutex;

  DeviceState& device() const { return device_; }
  std::size_t granularity() const { return mapper_status_.granularity; }
  bool is_debug() const { return is_debug_; }
  bool uses_segments() const { return is_debug_ || !mapper_status_.has_virtual_memory; }
  Statistics GetStatistics();
  Snapshot GetSnapshot();
  Options GetOptions() { return cache_.GetOptions(); }
  FailureHistory& failure_history() { return failure_history_; }

  // For SlowPath, which holds the mutex across its stages.

  MemoryBudget ReadBudget(bool reads_process_bytes = false)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  // The reserved plus available bytes at the latest ReadBudget.
  std::size_t capacity_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
    return capacity_bytes_;
  }
  const Options& options() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
    return option_state_.options();
  }
  GrowthPolicy& growth_policy() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) { return policy_; }
  GrowthRange FindGrowthRange(SizeCategory category, std::size_t bytes, const StreamState* user,
                              WaitCost max_wait_cost) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  // Adds between `range.min_bytes` and `bytes` to a free list. False if the driver rejects it.
  bool Grow(GrowthRange range, std::size_t bytes, std::size_t page_size, FreeListId free_list_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  // A block with its own driver allocation, for `sharing` or else for `debug`.
  std::size_t GetDedicatedSize(std::size_t bytes, std::optional<Sharing> sharing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  void* AllocateDedicated(CacheMiss& miss, std::optional<Sharing> sharing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);

  // Releases some free pages of at least `min_page_bytes`. Returns whether there were any.
  bool ReleaseLargePages(SizeCategory category, std::size_t min_page_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);

  struct RemapResult {
    void* pointer = nullptr;
    std::size_t free_page_bytes = 0;  // If they were too few for a new mapping.
    bool has_driver_failed = false;
  };
  // Serves the request from free pages, through an alias mapping.
  RemapResult Remap(CacheMiss& miss, WaitCost max_wait_cost, bool can_create_mapping)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);

  // Set when the small category could not grow, so that its next misses try large free blocks
  // without querying the device. Any growth or release clears it.
  bool is_small_category_exhausted() const { return is_small_category_exhausted_; }
  void MarkSmallCategoryExhausted() { is_small_category_exhausted_ = true; }

  // The remaining methods acquire the mutex.

  MemoryBudget GetBudget(bool reads_process_bytes = false) ABSL_LOCKS_EXCLUDED(mapping_mutex);

  struct OptionChange {
    std::size_t keep_bytes = 0;               // The caller trims the pool to this size,
    std::size_t preallocate_bytes = 0;        // and then preallocates this much.
    std::size_t restored_headroom_bytes = 0;  // Already subtracted from `keep_bytes`.
  };
  OptionChange UpdateOptions(absl::FunctionRef<void(OptionState&)> update)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Grows to `bytes` in total. Returns the growth that failed, or 0.
  std::size_t Preallocate(std::size_t bytes) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  void EnablePeerAccess(const Context& peer) ABSL_LOCKS_EXCLUDED(mapping_mutex);

  // Releases at least `release.bytes` of free pages whose work has completed, or all of them.
  std::size_t ReleasePages(const PageRelease& release) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Blocks until more pages are releasable. False if no event would make any releasable.
  bool WaitForFrees(const PageRelease& release) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  bool SynchronizeContext() { return cache_.SynchronizeContext(/*is_forced=*/false); }
  void DeliverEvents() { events_.DeliverEvents(); }
  // Releases about `bytes` on a thread that is not the program's, within kBackgroundReleaseTimeout.
  // It keeps `preallocate`, cannot invalidate a capture, and creates its own DriverScope.
  std::size_t ReleaseInBackground(std::size_t bytes) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // The bytes in free pages and pending blocks that a release could obtain, with waits.
  std::size_t CountReleasableBytes(bool is_automatic) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  AvailableMemory ReadAvailableMemory() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  std::vector<BlockInfo> ListPinningBlocks(std::size_t max_count)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // A graph may read blocks that the program frees after the capture. That is the program's error,
  // but other caching allocators tolerate it, so automatic releases skip those pages.
  void MarkPagesInUseAtCapture() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  std::vector<void*> ListAllocatedInSegments() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  bool HasSegments() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Releases everything, allocated blocks too. False if a graph or an open capture prevents that.
  bool Close() ABSL_LOCKS_EXCLUDED(mapping_mutex);

  // For Suspender, in pool_memory_suspend.cc.

  // No other release selects a suspended tag's pages.
  void SetSuspended(TagIndex tag, bool is_suspended) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Removes the tag's free pages and unused alias mappings. Returns the released device memory.
  std::size_t ReleaseUnusedPages(TagIndex tag) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  struct SuspendedPages {
    std::size_t released_bytes = 0;
    std::size_t exported_bytes = 0;  // These pages stay.
  };
  // Throws no driver error: a release that the driver rejects stays queued.
  SuspendedPages SuspendPages(TagIndex tag) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  struct ResumeFailure {
    std::size_t required_bytes = 0;
    std::size_t missing_bytes = 0;
  };
  // Maps all suspended pages of `tags`, or none.
  std::optional<ResumeFailure> ResumePages(std::span<const TagIndex> tags)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  void RetryFailedReleases() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  std::size_t CountDedicatedBytes() ABSL_LOCKS_EXCLUDED(mapping_mutex);

  // Host overflow, in pool_memory_overflow.cc.

  // Returns a block in host-backed pages, or null.
  void* AllocateOverflow(const CacheMiss& device_miss, WaitCost max_wait_cost)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Releases the free host-backed pages, and returns whether there were any.
  bool ReleaseOverflow(bool should_synchronize) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // These two create their own DriverScope.
  void ReleaseOverflowInBackground() ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // See Shortage::sufficient_overflow_bytes.
  std::size_t GetSufficientOverflowBytes(std::size_t request_bytes)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  // Returns true only for the pool's first call.
  bool TakeOverflowWarning() { return !has_warned_of_overflow_.exchange(true); }

  // Calls `export_page` with the page at `offset` in an exported block. Throws kInvalidArgument if
  // that block has been freed.
  struct ExportedPage {
    const Page& page;
    std::size_t offset_in_page = 0;
    std::size_t block_bytes = 0;
  };
  void VisitExportedPage(Address address, std::uint64_t serial, std::size_t offset,
                         absl::FunctionRef<void(const ExportedPage&)> export_page)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);
  std::optional<Address> MapImportedPages(std::span<Page> pages) ABSL_LOCKS_EXCLUDED(mapping_mutex);
  void ReleaseImportedPages(std::span<const Page> pages, std::optional<Address> address)
      ABSL_LOCKS_EXCLUDED(mapping_mutex);

 private:
  MemoryBudget ComputeBudget(const Options& options, bool reads_process_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  void AddMapperStatistics(Statistics& statistics) const;
  bool GrowOverflow(const CacheMiss& miss, WaitCost max_wait_cost)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  std::vector<SizeCategory> ListCategories(const PageRelease& release)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  void EvictAliasMappings() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  void ClearObsoleteCaptureMarks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  std::size_t ReleaseCategory(SizeCategory category, const PageRelease& release, PollReason reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  std::size_t CountFreePageBytes(const PageRelease& release, WaitCost max_wait_cost)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex);
  bool DeferPagesForRelease(std::size_t bytes) ABSL_LOCKS_EXCLUDED(mapping_mutex);

  DeviceState& device_;
  CentralCache& cache_;
  EventDispatcher& events_;
  MapperStatus mapper_status_;
  FailureHistory failure_history_;
  std::atomic<bool> is_debug_ = false;
  std::atomic<bool> has_warned_of_overflow_ = false;
  std::atomic<bool> is_small_category_exhausted_ = false;
  PageHeap pages_ ABSL_GUARDED_BY(mapping_mutex);
  GrowthPolicy policy_ ABSL_GUARDED_BY(mapping_mutex);
  OptionState option_state_ ABSL_GUARDED_BY(mapping_mutex);
  std::size_t capacity_bytes_ ABSL_GUARDED_BY(mapping_mutex) = 0;
  std::uint64_t allocation_count_at_capture_ ABSL_GUARDED_BY(mapping_mutex) = 0;
  bool is_closed_ ABSL_GUARDED_BY(mapping_mutex) = false;
};

}  // namespace millpond::internal
