// Constants shared by the writers and readers of Millpond's files. See docs/formats.md.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "millpond/statistics.h"

namespace millpond::internal {

// The version is an extra header column, which CSV libraries and older readers ignore.
inline constexpr const char* kTraceVersionKey = "trace_version=";
inline constexpr std::uint64_t kTraceVersion = 3;

inline std::string FormatTraceHeader() {
  return absl::StrFormat("op,id,bytes,stream,client,%s%d\n", kTraceVersionKey, kTraceVersion);
}

inline constexpr const char* kSnapshotFormat = "millpond-snapshot";
inline constexpr std::uint64_t kSnapshotVersion = 1;

// In the order of BlockState.
inline constexpr std::array kBlockStateNames = {"live", "cached", "pending", "remapped"};

// In the order of SlowPathStage. Snapshots store these names, so they must not change.
inline constexpr std::array<std::string_view, kSlowPathStageCount> kStoredStageNames = {
    "reuse finished blocks",     "grow",
    "borrow from other streams", "defragment",
    "release idle memory",       "pressure callbacks",
    "wait for pending frees",    "spend the headroom"};

inline std::string_view GetStoredStageName(SlowPathStage stage) {
  return kStoredStageNames.at(static_cast<std::size_t>(stage));
}

// Calls function(key, value) for each statistic that a snapshot stores.
template <typename AnyStatistics, typename Function>
void ForEachStatistic(AnyStatistics& statistics, Function function) {
  function("live_bytes", statistics.live_bytes);
  function("peak_live_bytes", statistics.peak_live_bytes);
  function("held_bytes", statistics.held_bytes);
  function("peak_held_bytes", statistics.peak_held_bytes);
  function("cached_bytes", statistics.cached_bytes);
  function("pending_bytes", statistics.pending_bytes);
  function("reserved_address_bytes", statistics.reserved_address_bytes);
  function("live_blocks", statistics.live_blocks);
  function("allocations", statistics.allocations);
  function("misses", statistics.misses);
  function("failures", statistics.failures);
  function("memory_calls", statistics.memory_calls);
  function("stream_waits", statistics.stream_waits);
  function("host_waits", statistics.host_waits);
}

// The same for the statistics of host memory, which a snapshot does not store.
template <typename AnyStatistics, typename Function>
void ForEachHostStatistic(AnyStatistics& statistics, Function function) {
  function("suspended_bytes", statistics.suspended_bytes);
  function("host_copy_bytes", statistics.host_copy_bytes);
  function("overflow_bytes", statistics.overflow_bytes);
  function("peak_overflow_bytes", statistics.peak_overflow_bytes);
  function("overflow_allocations", statistics.overflow_allocations);
}

inline void RequireKnownVersion(const char* format_name, std::uint64_t version,
                                std::uint64_t max_version) {
  if (version <= max_version) return;
  ThrowInvalidArgument(absl::StrFormat(
      "the %s has version %d, and this Millpond reads up to version %d: use a newer Millpond",
      format_name, version, max_version));
}

}  // namespace millpond::internal
