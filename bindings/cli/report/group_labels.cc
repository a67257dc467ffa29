#include "bindings/cli/report/group_labels.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "bindings/cli/report/stacks.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxLabelPartLength = 300;
constexpr int kMaxAddedFrameCount = 3;

using Duplicates = std::vector<BlockGroup*>;

std::string MakeInitialLabel(const BlockGroup& group, Grouping grouping) {
  if (group.name.empty())
    return grouping == Grouping::kKind || grouping == Grouping::kModule ? "unknown"
                                                                        : "not recorded";
  if (grouping == Grouping::kSize) return "blocks of " + group.name;
  if (grouping == Grouping::kStack) return RemoveDirectories(SummarizeStack(group.name));
  return group.name.substr(0, kMaxLabelPartLength);
}

std::vector<Duplicates> FindDuplicates(std::span<BlockGroup> groups) {
  std::map<std::string, Duplicates> groups_by_label;
  for (BlockGroup& group : groups) groups_by_label[group.label].push_back(&group);
  std::vector<Duplicates> duplicates;
  for (const auto& [label, equal_groups] : groups_by_label) {
    if (equal_groups.size() > 1) duplicates.push_back(equal_groups);
  }
  return duplicates;
}

// Appends the innermost frame in which the stacks differ.
void AppendDifferingFrame(const Duplicates& groups) {
  const std::vector<absl::string_view> first_frames = SplitFrames(groups.front()->name);
  std::size_t index = first_frames.size();
  for (const BlockGroup* group : groups) {
    const std::vector<absl::string_view> frames = SplitFrames(group->name);
    index = std::min<std::size_t>(index,
                                  std::ranges::mismatch(frames, first_frames).in1 - frames.begin());
  }
  for (BlockGroup* group : groups) {
    const std::vector<absl::string_view> frames = SplitFrames(group->name);
    if (index >= frames.size()) continue;
    const absl::string_view frame = frames[index].substr(0, kMaxLabelPartLength);
    const std::string short_frame = RemoveDirectories(frame);
    // If the label has the short form already, the directories may differ.
    absl::StrAppend(&group->label, ", via ",
                    group->label.find(short_frame) == std::string::npos
                        ? absl::string_view(short_frame)
                        : frame);
  }
}

}  // namespace

void AssignLabels(std::span<BlockGroup> groups, Grouping grouping) {
  for (BlockGroup& group : groups) group.label = MakeInitialLabel(group, grouping);
  for (int round = 0; grouping == Grouping::kStack && round < kMaxAddedFrameCount; ++round) {
    for (const Duplicates& duplicates : FindDuplicates(groups)) AppendDifferingFrame(duplicates);
  }
  for (const Duplicates& duplicates : FindDuplicates(groups)) {
    int number = 0;
    for (BlockGroup* group : duplicates) {
      group->label += grouping == Grouping::kSize ? absl::StrCat(" (", group->key, " bytes)")
                                                  : absl::StrCat(" #", ++number);
    }
  }
}

}  // namespace millpond::bench
