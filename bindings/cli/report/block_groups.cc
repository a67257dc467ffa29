#include "bindings/cli/report/block_groups.h"

#include <algorithm>

#include "bindings/cli/report/group_labels.h"
#include "bindings/cli/report/stacks.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxGroupCount = 20;
constexpr std::size_t kMaxNameLength = 16 * kKiB;

}  // namespace

std::string BlockGrouper::GetGroupName(std::uint64_t key, Grouping grouping) const {
  if (grouping == Grouping::kStream) return FormatStreamName(key);
  if (grouping == Grouping::kSize) return FormatSize(key);
  const bool is_derived = grouping == Grouping::kKind || grouping == Grouping::kModule;
  return (is_derived ? derived_names_ : trace_.names)[key].substr(0, kMaxNameLength);
}

std::uint64_t BlockGrouper::GetDerivedKey(std::uint32_t stack, Grouping grouping) {
  const auto [cached, is_new_stack] = keys_by_stack_.try_emplace({stack, grouping});
  if (!is_new_stack) return cached->second;
  const std::string name = grouping == Grouping::kKind ? GetTensorKind(trace_.names[stack])
                                                       : GetModuleName(trace_.names[stack]);
  const auto [found, is_new_name] = keys_by_name_.try_emplace(name, derived_names_.size());
  if (is_new_name) derived_names_.push_back(name);
  return cached->second = found->second;
}

std::uint64_t BlockGrouper::GetGroupKey(const SnapshotBlock& block, Grouping grouping) {
  switch (grouping) {
    case Grouping::kStream:
      return block.stream_id;
    case Grouping::kClient:
      return block.label.client;
    case Grouping::kStack:
      return block.label.stack;
    case Grouping::kKind:
    case Grouping::kModule:
      return GetDerivedKey(block.label.stack, grouping);
    case Grouping::kSize:
      break;
  }
  return block.requested;
}

BlockGroups BlockGrouper::GroupBlocks(std::span<const SnapshotBlock> blocks, Grouping grouping) {
  absl::flat_hash_map<std::uint64_t, std::pair<std::size_t, std::size_t>> totals;
  for (const SnapshotBlock& block : blocks) {
    if (block.state != BlockState::kLive) continue;
    auto& [bytes, count] = totals[GetGroupKey(block, grouping)];
    bytes += block.requested;
    ++count;
  }
  std::vector<BlockGroup> sorted_groups;
  sorted_groups.reserve(totals.size());
  for (const auto& [key, total] : totals)
    sorted_groups.push_back({key, "", total.first, total.second});
  std::ranges::sort(sorted_groups, [](const BlockGroup& a, const BlockGroup& b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.key < b.key;
  });

  BlockGroups groups;
  for (BlockGroup& group : sorted_groups) {
    if (groups.largest.size() < kMaxGroupCount) {
      group.name = GetGroupName(group.key, grouping);
      groups.largest.push_back(group);
    } else {
      groups.rest.bytes += group.bytes;
      groups.rest.blocks += group.blocks;
      ++groups.rest_count;
    }
  }
  AssignLabels(groups.largest, grouping);
  return groups;
}

}  // namespace millpond::bench
