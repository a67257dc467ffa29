// Statistics, peaks and descriptions of blocks.
#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/cache/central_cache.h"

namespace millpond::internal {

CentralCache::Usage CentralCache::GetUsage() {
  const SpinLockHolder lock(lock_);
  return {.allocated_bytes = allocated_bytes(),
          .block_count = allocated_.size(),
          .allocation_count = counters_.allocations,
          .stream_wait_count = counters_.stream_waits,
          .overflow_allocation_count = counters_.overflow_allocations};
}

Options CentralCache::GetOptions() {
  const SpinLockHolder lock(lock_);
  return options_;
}

std::vector<BlockId> CentralCache::ListFreeIds(const StreamState& stream) {
  std::vector<BlockId> ids;
  for (const SizeCategory category : device_categories_) {
    heap_.AppendFree(stream.free_list.id(), category, ids);
  }
  return ids;
}

std::size_t CentralCache::CountFreeBytes(const StreamState& stream) {
  std::size_t bytes = 0;
  for (const BlockId id : ListFreeIds(stream)) bytes += heap_[id].size;
  return bytes;
}

std::size_t CentralCache::CountFreeBytes(const GraphPoolState& graph_pool) {
  const SpinLockHolder lock(lock_);
  std::size_t bytes = 0;
  for (const StreamState* stream : streams_.ListGraphPoolStreams()) {
    if (stream->graph_pool.get() == &graph_pool) bytes += CountFreeBytes(*stream);
  }
  return bytes;
}

std::size_t CentralCache::CountAwaitableBytes() {
  const SpinLockHolder lock(lock_);
  std::size_t bytes = 0;
  for (const StreamUseTracker::Pending& pending : uses_.ListPending(nullptr, kUnreachable)) {
    if (GetLocation(heap_[pending.id].category) == BlockLocation::kDevice)
      bytes += heap_[pending.id].size;
  }
  return bytes;
}

bool CentralCache::IsAnyBlockRetainedByGraph() {
  const SpinLockHolder lock(lock_);
  return uses_.IsAnyBlockRetainedByGraph();
}

FreeBlockSnapshot CentralCache::GetFreeBlocks(SizeCategory category) {
  const SpinLockHolder lock(lock_);
  return ListFreeBlocks(category, nullptr);
}

FreeBlockSnapshot CentralCache::GetReclaimableBlocks(SizeCategory category) {
  const SpinLockHolder lock(lock_);
  std::vector<FreeBlock> blocks = ListFreeBlocks(category, nullptr).blocks();
  std::erase_if(blocks, [this](const FreeBlock& block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    const FreeListId list_id = heap_[block.id].free_list_id;
    return list_id != FreeListId::kShared && streams_.GetStream(list_id).IsRetained();
  });
  return FreeBlockSnapshot(std::move(blocks));
}

std::vector<BlockInfo> CentralCache::ListPinningBlocks(
    std::size_t max_count, absl::FunctionRef<bool(Address)> is_page_start) {
  const SpinLockHolder lock(lock_);
  std::vector<FreeBlock> free_blocks;
  for (const SizeCategory category : device_categories_) {
    if (category == SizeCategory::kDedicated) continue;
    const FreeBlockSnapshot snapshot = ListFreeBlocks(category, nullptr);
    free_blocks.insert(free_blocks.end(), snapshot.blocks().begin(), snapshot.blocks().end());
  }
  std::ranges::stable_sort(free_blocks, std::greater(), &FreeBlock::size);
  std::vector<BlockInfo> pinning_blocks;
  for (const FreeBlock& free_block : free_blocks) {
    for (const auto& [id, boundary] : {std::pair(heap_[free_block.id].previous, free_block.address),
                                       std::pair(heap_[free_block.id].next, free_block.end())}) {
      if (pinning_blocks.size() == max_count) return pinning_blocks;
      const Address address = heap_[id].address;
      if (id != BlockId::kNone && allocated_.Find(heap_.blocks(), address) == id &&
          !is_page_start(boundary) &&
          std::ranges::count(pinning_blocks, address, &BlockInfo::address) == 0) {
        pinning_blocks.push_back(DescribeBlock(id, BlockState::kLive, heap_[id].stream));
      }
    }
  }
  return pinning_blocks;
}

Statistics CentralCache::GetStatistics() {
  const SpinLockHolder lock(lock_);
  return ComputeStatistics();
}

Snapshot CentralCache::GetSnapshot() {
  const SpinLockHolder lock(lock_);
  return {ComputeStatistics(), ListBlocks()};
}

Statistics CentralCache::ComputeStatistics() {
  Statistics statistics = counters_;
  statistics.peak_live_bytes = std::max(counters_.peak_live_bytes, recent_peak_);
  statistics.live_blocks = allocated_.size() - off_device_block_count_;
  statistics.pending_bytes = CountPendingDeviceBytes();
  for (const StreamState* stream : streams_.ListGraphPoolStreams()) {
    if (stream->IsRetained()) statistics.pending_bytes += CountFreeBytes(*stream);
  }
  statistics.cached_bytes =
      SaturatingSubtract(counters_.held_bytes, allocated_bytes() + statistics.pending_bytes);
  return statistics;
}

void CentralCache::RestartRecentPeak() {
  for (std::size_t* peak : {&counters_.peak_live_bytes, &earlier_demand_, &unsampled_peak_}) {
    *peak = std::max(*peak, recent_peak_);
  }
  recent_peak_ = counters_.live_bytes;
}

void CentralCache::ResetPeakDemand() {
  const SpinLockHolder lock(lock_);
  RestartRecentPeak();
  earlier_demand_ = 0;
}

std::size_t CentralCache::TakePeakSample() {
  const SpinLockHolder lock(lock_);
  RestartRecentPeak();
  return std::exchange(unsampled_peak_, 0) + padding_bytes_;
}

void CentralCache::ResetPeaks() {
  const SpinLockHolder lock(lock_);
  RestartRecentPeak();
  counters_.peak_live_bytes = 0;
  counters_.peak_held_bytes = counters_.held_bytes;
  counters_.peak_overflow_bytes = counters_.overflow_bytes;
  for (ClientUsage& usage : clients_) usage.peak_live_bytes = usage.live_bytes;
}

BlockInfo CentralCache::DescribeBlock(BlockId id, BlockState state, void* stream) {
  const Block& block = heap_[id];
  const StreamState* owner = block.free_list_id >= FreeListId::kFirstStream
                                 ? &streams_.GetStream(block.free_list_id)
                                 : uses_.FindBoundStream(id);
  const bool is_private = owner != nullptr && owner->IsPrivate() && !streams_.IsDeviceWide(*owner);
  BlockInfo info{.address = block.address,
                 .size = block.size,
                 .requested = state == BlockState::kLive ? block.requested() : 0,
                 .state = state,
                 .private_pool = is_private ? owner->graph_pool->private_id : 0,
                 .is_among_small_blocks = IsSmall(block.category),
                 .is_stitched = block.is_remapped,
                 .client = Client::FromNumber(state == BlockState::kLive ? block.client : 0),
                 .location = GetLocation(block.category)};
  if (stream != nullptr) info.stream = Stream(static_cast<CUstream>(stream));
  return info;
}

std::optional<BlockInfo> CentralCache::FindBlock(const void* pointer) {
  const SpinLockHolder lock(lock_);
  const BlockId id = allocated_.Find(heap_.blocks(), reinterpret_cast<Address>(pointer));
  if (id == BlockId::kNone) return std::nullopt;
  return DescribeBlock(id, BlockState::kLive, heap_[id].stream);
}

std::vector<BlockInfo> CentralCache::ListBlocks() {
  std::vector<BlockInfo> blocks;
  for (const BlockId id : allocated_.List(heap_.blocks())) {
    blocks.push_back(DescribeBlock(id, BlockState::kLive, heap_[id].stream));
  }
  for (const BlockId id : uses_.ListPendingIds()) {
    blocks.push_back(DescribeBlock(id, BlockState::kPending, nullptr));
  }
  for (const auto& [id, remapped] : remapped_) {
    for (const BlockId primary : remapped.primary_blocks) {
      blocks.push_back(DescribeBlock(primary, BlockState::kRemapped, nullptr));
    }
  }
  for (const SizeCategory category : heap_.categories()) {
    const FreeBlockSnapshot snapshot = ListFreeBlocks(category, nullptr, /*lists_all=*/true);
    for (const FreeBlock& block : snapshot.blocks()) {
      const FreeListId list_id = heap_[block.id].free_list_id;
      const StreamState& owner =
          list_id == FreeListId::kShared ? streams_.host() : streams_.GetStream(list_id);
      blocks.push_back(DescribeBlock(
          block.id, owner.IsRetained() ? BlockState::kPending : BlockState::kCached, owner.handle));
    }
  }
  std::ranges::sort(blocks, {}, &BlockInfo::address);
  return blocks;
}

std::vector<ClientUsage> CentralCache::ListClients() {
  const SpinLockHolder lock(lock_);
  std::vector<ClientUsage> clients = clients_;
  std::erase_if(clients, [](const ClientUsage& usage) { return !usage.client; });
  return clients;
}

std::vector<BlockInfo> CentralCache::ListLargestBlocks(std::size_t max_count) {
  std::vector<BlockInfo> largest;
  const SpinLockHolder lock(lock_);
  for (std::size_t index = 1; index < heap_.blocks().size(); ++index) {
    if (index % kMaxScannedRecordCount == 0) YieldLock();
    const auto id = static_cast<BlockId>(index);
    const Block& block = heap_[id];
    if (block.free_list_id != FreeListId::kNone || block.is_off_device ||
        (largest.size() == max_count && block.requested() <= largest.back().requested) ||
        allocated_.Find(heap_.blocks(), block.address) != id) {
      continue;
    }
    largest.insert(
        std::ranges::upper_bound(largest, block.requested(), std::greater(), &BlockInfo::requested),
        DescribeBlock(id, BlockState::kLive, block.stream));
    if (largest.size() > max_count) largest.pop_back();
  }
  return largest;
}

std::uint64_t CentralCache::AssignExportSerial(void* pointer) {
  const SpinLockHolder lock(lock_);
  const BlockId id = FindAllocated(pointer);
  if (GetLocation(heap_[id].category) != BlockLocation::kDevice) {
    ThrowInvalidArgument("Cannot export a block that is suspended or in host memory.");
  }
  return uses_.AssignExportSerial(id);
}

std::optional<CentralCache::ExportedBlock> CentralCache::FindExportedBlock(Address address,
                                                                           std::uint64_t serial) {
  const SpinLockHolder lock(lock_);
  const BlockId id = allocated_.Find(heap_.blocks(), address);
  if (id == BlockId::kNone || !uses_.HasExportSerial(id, serial)) return std::nullopt;
  return ExportedBlock{heap_[id].size, heap_[id].is_remapped ? remapped_.at(id).alias : nullptr};
}

void CentralCache::ThrowInvalidPointer(void* pointer) {
  const auto address = reinterpret_cast<Address>(pointer);
  std::string cause =
      "It is outside this pool: it came from another pool, device or allocator, or it was freed "
      "and its memory released.";
  for (const BlockInfo& block : ListBlocks()) {
    if (address < block.address || address >= block.address + block.size) continue;
    cause = block.state != BlockState::kLive
                ? "It is in memory that is already free. Check for a double free."
                : absl::StrFormat(
                      "It points %d bytes into the block of %s at %#x. Pass the pointer that "
                      "Allocate returned. If Allocate returned this one, it was already freed.",
                      address - block.address, FormatSize(block.requested), block.address);
  }
  throw Error(ErrorCode::kInvalidPointer,
              absl::StrFormat("%p is not an allocated block. %s", pointer, cause));
}

}  // namespace millpond::internal
