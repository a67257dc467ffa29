#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "bench/trace/trace.h"

namespace millpond::bench {

enum class Grouping { kStream, kClient, kStack, kSize, kKind, kModule };
inline constexpr std::array kGroupingNames = {"stream", "client", "stack",
                                              "size",   "kind",   "module"};

// The allocated blocks that have the same value of a Grouping.
struct BlockGroup {
  std::uint64_t key = 0;
  std::string name;  // Empty if the trace does not record it.
  std::size_t bytes = 0;
  std::size_t blocks = 0;
  std::string label;  // A short form of `name` that no other group has.
};

struct BlockGroups {
  std::vector<BlockGroup> largest;
  BlockGroup rest;
  std::size_t rest_count = 0;
};

class BlockGrouper {
 public:
  explicit BlockGrouper(const Trace& trace) : trace_(trace) {}

  std::uint64_t GetGroupKey(const SnapshotBlock& block, Grouping grouping);
  BlockGroups GroupBlocks(std::span<const SnapshotBlock> blocks, Grouping grouping);

 private:
  // Returns the index in derived_names_ of the stack's kind or module.
  std::uint64_t GetDerivedKey(std::uint32_t stack, Grouping grouping);
  std::string GetGroupName(std::uint64_t key, Grouping grouping) const;

  const Trace& trace_;
  std::vector<std::string> derived_names_;
  absl::flat_hash_map<std::string, std::uint64_t> keys_by_name_;
  absl::flat_hash_map<std::pair<std::uint32_t, Grouping>, std::uint64_t> keys_by_stack_;
};

}  // namespace millpond::bench
