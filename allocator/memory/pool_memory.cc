// Budgets, growth, remapping and sharing.
#include "allocator/memory/pool_memory.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/memory/process_quota.h"

namespace millpond::internal {

PoolMemory::PoolMemory(DeviceState& device, CentralCache& cache, EventDispatcher& events)
    : mapping_mutex(device.mapping_mutex_),
      device_(device),
      cache_(cache),
      events_(events),
      pages_(device.context().device(), device.memory(), mapper_status_) {}

void PoolMemory::AddMapperStatistics(Statistics& statistics) const {
  statistics.memory_calls = mapper_status_.memory_call_count;
  statistics.reserved_address_bytes = mapper_status_.reserved_address_bytes;
  statistics.backing = uses_segments() ? Backing::kSegments : Backing::kVirtualMemory;
}

Statistics PoolMemory::GetStatistics() {
  Statistics statistics = cache_.GetStatistics();
  AddMapperStatistics(statistics);
  return statistics;
}

Snapshot PoolMemory::GetSnapshot() {
  Snapshot snapshot = cache_.GetSnapshot();
  AddMapperStatistics(snapshot.statistics);
  return snapshot;
}

MemoryBudget PoolMemory::ComputeBudget(const Options& options, bool reads_process_bytes) {
  const bool is_host = device_.is_host();
  BudgetInputs inputs{
      .is_host = is_host,
      .device_total_bytes = device_.total_bytes(),
      .device_free_bytes = is_host ? device_.total_bytes() : Context::ReadMemory().free,
      .pool_bytes = cache_.reserved_bytes(),
      .all_pools_bytes = device_.reserved_bytes(),
      .quota = is_host ? QuotaOptions{} : GetProcessQuota()};
  // Total minus free would count other processes against `fraction`, so NVML is asked.
  if ((options.fraction < 1.0 || inputs.quota.is_set() || reads_process_bytes) && !is_host) {
    inputs.process_bytes = device_.context().ReadProcessBytes();
  }
  const bool has_fraction = options.fraction < 1.0 || inputs.quota.fraction < 1.0;
  if (has_fraction && !is_host && !inputs.process_bytes && inputs.pool_bytes > 0 &&
      !std::exchange(device_.has_warned_of_fraction_, true)) {
    absl::FPrintF(
        stderr,
        "millpond: on GPU %d, `fraction` excludes the CUDA context and libraries, because "
        "NVML does not report this process's memory. In a container, enable the driver "
        "capability `utility` or share the host's PID namespace.\n",
        device_.device().ordinal());
  }
  if (inputs.quota.limit && !device_.context_bytes_) {
    device_.context_bytes_ =
        SaturatingSubtract(inputs.process_bytes.value_or(0), inputs.all_pools_bytes);
  }
  inputs.context_bytes = device_.context_bytes_.value_or(0);
  return MemoryBudget::Compute(inputs, options);
}

MemoryBudget PoolMemory::ReadBudget(bool reads_process_bytes) {
  pages_.RetryFailedReleases();
  const MemoryBudget budget = ComputeBudget(options(), reads_process_bytes);
  capacity_bytes_ = cache_.reserved_bytes() + budget.available_to_pool;
  return budget;
}

MemoryBudget PoolMemory::GetBudget(bool reads_process_bytes) {
  const DriverScope scope(device_.context());
  const MutexLock lock(mapping_mutex);
  return ReadBudget(reads_process_bytes);
}

PoolMemory::OptionChange PoolMemory::UpdateOptions(absl::FunctionRef<void(OptionState&)> update) {
  const MutexLock lock(mapping_mutex);
  OptionState state = option_state_;
  update(state);
  const Options& updated = state.options();
  const std::size_t reserved_bytes = cache_.reserved_bytes();
  if (updated.debug != options().debug && reserved_bytes > 0) {
    ThrowInvalidArgument("The debug option can change only while the pool holds no memory.");
  }
  if (updated.host_overflow > 0 && options().host_overflow == 0) pages_.RequireHostPageSupport();
  const MemoryBudget budget = ComputeBudget(updated, /*reads_process_bytes=*/false);
  const std::size_t headroom_to_restore =
      updated.headroom != options().headroom ? budget.used_headroom_bytes : 0;
  const bool preallocates = updated.preallocate > options().preallocate && !updated.debug;
  cache_.Configure(updated, budget.max_reserved_bytes);
  is_debug_ = updated.debug;
  option_state_ = state;
  return {.keep_bytes = std::min(SaturatingSubtract(reserved_bytes, headroom_to_restore),
                                 budget.max_reserved_bytes),
          .preallocate_bytes = preallocates ? updated.preallocate : 0,
          .restored_headroom_bytes = headroom_to_restore};
}

GrowthRange PoolMemory::FindGrowthRange(SizeCategory category, std::size_t bytes,
                                        const StreamState* user, WaitCost max_wait_cost) {
  if (uses_segments()) return {.category = category, .min_bytes = RoundUp(bytes, granularity())};
  return cache_.FindGrowthRange(category, bytes, granularity(), user, max_wait_cost);
}

bool PoolMemory::Grow(GrowthRange range, std::size_t bytes, std::size_t page_size,
                      FreeListId free_list_id) {
  if (range.gap == BlockId::kNone && !uses_segments()) {
    const std::size_t total_bytes = device_.total_bytes();
    const std::size_t address_bytes = !IsSmall(range.category) ? total_bytes * kLargeRangeMultiplier
                                                               : total_bytes / kSmallRangeDivisor;
    if (const std::optional<Extent> addresses = pages_.AddRange(address_bytes, bytes)) {
      range.gap = cache_.AddUnmappedRange(range.category, *addresses);
      range.gap_extent = *addresses;
    }
  }
  std::optional<Extent> extent;
  if (range.gap == BlockId::kNone) {
    extent = pages_.AddSegment(bytes, bytes);
    if (!extent) return false;
  } else {
    // Only the holder of the mapping mutex changes gaps, so this one is still valid.
    extent = Extent{range.gap_extent.address, std::min(bytes, range.gap_extent.size)};
    const std::vector<std::size_t> page_sizes = GrowthPolicy::SplitIntoPages(
        extent->size, page_size, range.has_remainder && extent->size == range.min_bytes,
        granularity());
    if (!pages_.MapNewPages(range.category, extent->address, page_sizes)) return false;
    policy_.RecordGrowth(page_sizes.size());
  }
  device_.AddReservedBytes(extent->size);
  is_small_category_exhausted_ = false;
  cache_.AddMemory(range.category, range.gap, *extent, free_list_id);
  return true;
}

std::size_t PoolMemory::Preallocate(std::size_t bytes) {
  const MutexLock lock(mapping_mutex);
  const std::size_t available_bytes = ReadBudget().available_to_pool;
  const std::size_t reserved_bytes = cache_.reserved_bytes();
  const std::size_t growth = RoundDown(SaturatingSubtract(bytes, reserved_bytes), granularity());
  if (growth > available_bytes) return growth;
  const std::size_t small_bytes =
      growth <= granularity()
          ? 0
          : RoundUp(std::min(growth / kSmallPreallocationDivisor, kMaxSmallPreallocationBytes),
                    granularity());
  const std::size_t page_size =
      GrowthPolicy::GetPageSize({bytes, bytes, reserved_bytes, available_bytes}, granularity());
  for (const auto& [category, size] : {std::pair(SizeCategory::kLarge, growth - small_bytes),
                                       std::pair(SizeCategory::kSmall, small_bytes)}) {
    bool has_grown = size == 0;
    // The first attempt may find that the driver has no virtual memory.
    for (int attempt = 0; attempt < 2 && !has_grown; ++attempt) {
      has_grown = Grow(FindGrowthRange(category, size, nullptr, kNoWait), size, page_size,
                       FreeListId::kShared);
    }
    if (!has_grown) return growth;
  }
  return 0;
}

// The driver packs small cuMemAlloc allocations into one page, which an export would expose.
std::size_t PoolMemory::GetDedicatedSize(std::size_t bytes, std::optional<Sharing> sharing) {
  if (!sharing) return RoundUp(bytes, kAlignment);
  return RoundUp(bytes, sharing == Sharing::kIpc ? granularity() : pages_.ReadExportGranularity());
}

void* PoolMemory::AllocateDedicated(CacheMiss& miss, std::optional<Sharing> sharing) {
  const std::size_t size = GetDedicatedSize(miss.bytes, sharing);
  const bool is_segment = sharing != Sharing::kDescriptor;
  const std::optional<Extent> extent = is_segment
                                           ? pages_.AddSegment(size, sharing ? size : miss.bytes)
                                           : pages_.AddExportablePage(size);
  if (!extent) return nullptr;
  device_.AddReservedBytes(extent->size);
  is_small_category_exhausted_ = false;
  return cache_.AddDedicatedBlock(*extent, is_segment, miss);
}

PoolMemory::RemapResult PoolMemory::Remap(CacheMiss& miss, WaitCost max_wait_cost,
                                          bool can_create_mapping) {
  RemapPlan plan;
  std::vector<BlockId> taken = cache_.TakeForRemap(
      miss, [&](const FreeBlockSnapshot& snapshot, std::size_t bytes)
                ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapping_mutex) {
                  plan = pages_.PlanRemap(snapshot, bytes, max_wait_cost, can_create_mapping);
                  return plan.extents;
                });
  if (plan.free_page_bytes > 0) miss.RecordAttempt(SlowPathStage::kDefragment);
  if (taken.empty()) return {.free_page_bytes = plan.free_page_bytes};

  std::optional<AliasRange> range = std::move(plan.existing_range);
  if (!range) {
    try {
      EvictAliasMappings();
      policy_.RecordRemap(plan.pages.size());
      range = pages_.AddAlias(std::move(plan), miss.aligned_bytes);
    } catch (const Error&) {
      cache_.CancelRemap(miss, taken);
      throw;
    }
  }
  if (range) return {.pointer = cache_.AllocateRemapped(miss, std::move(taken), *range)};
  cache_.CancelRemap(miss, taken);
  return {.has_driver_failed = true};
}

void PoolMemory::EvictAliasMappings() {
  if (!pages_.HasTooManyAliases(cache_.reserved_bytes())) return;
  std::vector<AliasMapping*> mappings = pages_.ListOldAliases();
  // Those that are still in use must not hide the others from the next call.
  for (AliasMapping* mapping : mappings) pages_.MarkAliasUsed(*mapping);
  cache_.FilterUnusedAliases(mappings);
  for (AliasMapping* mapping : mappings) {
    policy_.RecordRemap(mapping->pages.size());
    pages_.RemoveAlias(*mapping);
  }
}

void PoolMemory::EnablePeerAccess(const Context& peer) {
  const Context& own = device_.context();
  int can_access = 0;
  Check(Cuda().DeviceCanAccessPeer(&can_access, peer.device(), own.device()),
        "cuDeviceCanAccessPeer");
  if (can_access == 0) {
    ThrowInvalidArgument(absl::StrFormat(
        "GPU %d has no path to the memory of GPU %d. Copy with cudaMemcpyPeerAsync instead.",
        peer.device(), own.device()));
  }
  {
    // This covers cuMemAlloc segments only.
    const ContextScope scope(peer);
    CheckUnless(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, Cuda().CtxEnablePeerAccess(own.handle(), 0),
                "cuCtxEnablePeerAccess");
  }
  const MutexLock lock(mapping_mutex);
  pages_.AddPeer(peer.device());
}

void PoolMemory::VisitExportedPage(Address address, std::uint64_t serial, std::size_t offset,
                                   absl::FunctionRef<void(const ExportedPage&)> export_page) {
  const MutexLock lock(mapping_mutex);
  const auto block = cache_.FindExportedBlock(address, serial);
  if (!block) ThrowInvalidArgument("The block has been freed.");
  if (offset >= block->size) ThrowInvalidArgument("The offset exceeds the block's size.");
  const Address target = address + offset;
  if (const AliasMapping* alias = block->alias) {
    const auto start = std::ranges::upper_bound(alias->addresses, target) - 1;
    export_page({*alias->pages[start - alias->addresses.begin()], target - *start, block->size});
  } else {
    const Page& page = pages_.FindPage(target);
    export_page({page, target - page.address, block->size});
  }
}

std::optional<Address> PoolMemory::MapImportedPages(std::span<Page> pages) {
  const MutexLock lock(mapping_mutex);
  return pages_.MapImportedPages(pages);
}

void PoolMemory::ReleaseImportedPages(std::span<const Page> pages, std::optional<Address> address) {
  const MutexLock lock(mapping_mutex);
  pages_.ReleaseImportedPages(pages, address);
}

}  // namespace millpond::internal
