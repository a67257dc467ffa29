// Tags, and the blocks that are not in device memory: those of a suspended tag, and host overflow.
#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/cache/central_cache.h"

namespace millpond::internal {
namespace {

std::string FormatTag(const std::string& name) {
  return name.empty() ? "the pool's untagged memory" : absl::StrFormat("the tag '%s'", name);
}

}  // namespace

std::uint64_t CentralCache::BeginTagScope(std::string_view name) {
  if (is_host_) ThrowInvalidArgument("Only device memory can have tags.");
  const SpinLockHolder lock(lock_);
  const auto index =
      static_cast<std::size_t>(std::ranges::find(tags_, name, &TagState::name) - tags_.begin());
  if (index > kMaxTagCount) {
    ThrowInvalidArgument(absl::StrFormat("A pool supports at most %d tags.", kMaxTagCount));
  }
  const auto tag = static_cast<TagIndex>(index);
  if (index == tags_.size()) {
    tags_.push_back({std::string(name)});
    for (const SizeCategory category : GetCategories(tag)) heap_.AddCategory(category);
    UpdateDeviceCategories();
  }
  tag_scopes_.push_back({++latest_tag_scope_id_, std::this_thread::get_id(), tag});
  UpdateFastPathLocked();
  return latest_tag_scope_id_;
}

void CentralCache::EndTagScope(std::uint64_t id) {
  const SpinLockHolder lock(lock_);
  std::erase_if(tag_scopes_, [id](const TagScope& scope) { return scope.id == id; });
  UpdateFastPathLocked();
}

TagIndex CentralCache::SelectTag() {
  TagIndex tag = kUntagged;
  for (const TagScope& scope : tag_scopes_) {
    if (scope.thread == std::this_thread::get_id()) tag = scope.tag;
  }
  if (tags_[tag].is_suspended) {
    ThrowInvalidArgument(absl::StrFormat("Cannot allocate while %s is suspended. Resume it first.",
                                         FormatTag(tags_[tag].name)));
  }
  return tag;
}

std::vector<std::string> CentralCache::ListTagNames() {
  const SpinLockHolder lock(lock_);
  std::vector<std::string> names;
  names.reserve(tags_.size());
  for (const TagState& tag : tags_) names.push_back(tag.name);
  return names;
}

void CentralCache::SetSuspended(TagIndex tag, bool is_suspended) {
  const SpinLockHolder lock(lock_);
  if (is_suspended && tags_[tag].miss_count > 0) {
    ThrowInvalidArgument(absl::StrFormat("Cannot suspend %s during an allocation from it.",
                                         FormatTag(tags_[tag].name)));
  }
  tags_[tag].is_suspended = is_suspended;
  UpdateDeviceCategories();
  UpdateFastPathLocked();
}

void CentralCache::UpdateDeviceCategories() {
  device_categories_.clear();
  for (const SizeCategory category : heap_.categories()) {
    if (GetLocation(category) == BlockLocation::kDevice) device_categories_.push_back(category);
  }
}

std::vector<SizeCategory> CentralCache::ListDeviceCategories() {
  const SpinLockHolder lock(lock_);
  return device_categories_;
}

std::vector<SizeCategory> CentralCache::ListAllCategories() {
  const SpinLockHolder lock(lock_);
  return heap_.categories();
}

BlockLocation CentralCache::GetLocation(SizeCategory category) const {
  if (category == SizeCategory::kOverflow) return BlockLocation::kHost;
  const std::optional<TagIndex> tag = GetTag(category);
  return tag && tags_[*tag].is_suspended ? BlockLocation::kSuspended : BlockLocation::kDevice;
}

std::vector<int> CentralCache::ListOtherDevices() {
  const SpinLockHolder lock(lock_);
  std::vector<int> ordinals;
  ordinals.reserve(peers_.size() + streams_.active().size());
  for (const Context* peer : peers_) ordinals.push_back(peer->device());
  for (const StreamState* stream : streams_.active()) ordinals.push_back(stream->context->device());
  std::erase(ordinals, context_.device());
  std::ranges::sort(ordinals);
  ordinals.erase(std::ranges::unique(ordinals).begin(), ordinals.end());
  return ordinals;
}

// A graph may read a pending block, so its contents count too.
std::vector<BlockId> CentralCache::ListBlocksWithContents(TagIndex tag) {
  std::vector<BlockId> ids = allocated_.List(heap_.blocks());
  std::ranges::copy(uses_.ListPendingIds(), std::back_inserter(ids));
  std::erase_if(ids, [&](BlockId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return GetTag(heap_[id].category) != tag;
  });
  return ids;
}

std::vector<Extent> CentralCache::ListUnsharedExtents(TagIndex tag) {
  struct Entry : Extent {
    bool starts_range = false;
  };
  std::vector<Entry> entries;
  {
    const SpinLockHolder lock(lock_);
    for (const BlockId id : ListBlocksWithContents(tag)) {
      const Block& block = heap_[id];
      if (uses_.IsExported(id)) continue;
      entries.push_back({{block.address, block.size}, block.previous == BlockId::kNone});
    }
  }
  std::ranges::sort(entries, {}, &Entry::address);
  std::vector<Extent> extents;
  for (const Entry& entry : entries) {
    if (!extents.empty() && extents.back().end() == entry.address && !entry.starts_range) {
      extents.back().size += entry.size;
    } else {
      extents.push_back({entry.address, entry.size});
    }
  }
  return extents;
}

std::vector<Extent> CentralCache::ListExportedExtents(TagIndex tag) {
  const SpinLockHolder lock(lock_);
  std::vector<Extent> extents;
  for (const BlockId id : ListBlocksWithContents(tag)) {
    if (!uses_.IsExported(id)) continue;
    for (const BlockId primary :
         heap_[id].is_remapped ? remapped_.at(id).primary_blocks : std::vector{id}) {
      extents.push_back({heap_[primary].address, heap_[primary].size});
    }
  }
  return extents;
}

void CentralCache::SetOffDevice(Block& block, bool is_off_device) {
  if (block.is_off_device == is_off_device) return;
  block.is_off_device = is_off_device;
  const std::size_t sign = is_off_device ? -std::size_t{1} : 1;
  counters_.live_bytes += sign * block.requested();
  padding_bytes_ += sign * block.padding;
  off_device_block_count_ -= sign;
}

void CentralCache::AccountSuspendedPages(TagIndex tag, std::span<Page* const> pages,
                                         bool is_suspended) {
  const SpinLockHolder lock(lock_);
  for (const Page* page : pages) {
    if (GetTag(page->category) != tag) continue;
    AccountMemory(is_suspended ? Event::Kind::kRelease : Event::Kind::kGrow, page->category, *page,
                  /*is_segment=*/false);
    counters_.suspended_bytes += is_suspended ? page->size : -page->size;
  }
  for (const BlockId id : allocated_.List(heap_.blocks())) {
    if (GetTag(heap_[id].category) == tag && !uses_.IsExported(id)) {
      SetOffDevice(heap_[id], is_suspended);
    }
  }
  recent_peak_ = std::max(recent_peak_, counters_.live_bytes);
}

std::size_t CentralCache::CountPendingDeviceBytes() {
  std::size_t bytes = uses_.pending_bytes();
  if (device_categories_.size() == heap_.categories().size()) return bytes;
  for (const BlockId id : uses_.ListPendingIds()) {
    if (GetLocation(heap_[id].category) != BlockLocation::kDevice) bytes -= heap_[id].size;
  }
  return bytes;
}

void CentralCache::SetHostCopyBytes(std::size_t bytes) {
  const SpinLockHolder lock(lock_);
  counters_.host_copy_bytes = bytes;
}

void* CentralCache::ReuseOverflowBlock(CacheMiss& miss, WaitCost max_wait_cost) {
  const SpinLockHolder lock(lock_);
  PollStreams(&miss.stream, PollReason::kMissAboveTarget);
  streams_.MoveCompletedBlocks(miss.category, &miss.stream);
  miss.categories = {};
  const std::size_t device_peak = recent_peak_;
  void* pointer = AllocateBestFit(miss.stream, miss.category, miss.bytes);
  if (pointer == nullptr) pointer = AllocateRun(miss, miss.category, max_wait_cost);
  if (pointer == nullptr) return nullptr;
  SetOffDevice(heap_[FindAllocated(pointer)], true);
  recent_peak_ = device_peak;
  ++counters_.overflow_allocations;
  return pointer;
}

}  // namespace millpond::internal
