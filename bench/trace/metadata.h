// Information about the recorded run, other than its allocations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "millpond/snapshot.h"

namespace millpond::bench {

enum class Format { kTrace, kTorchSnapshot, kRmmLog, kFailureSnapshot, kTorchProfile };

// The origin of an allocation, as indices into Trace::names. 0 means unknown.
struct Label {
  std::uint32_t client = 0;
  std::uint32_t stack = 0;
};

// An address range of the recorded allocator.
struct SnapshotBlock {
  std::uint64_t address = 0;
  std::size_t size = 0;
  std::size_t requested = 0;
  BlockState state = BlockState::kCached;
  std::uint64_t stream_id = 0;
  Label label;
};

struct FailedRequest {
  std::size_t row = 0;  // The index of the first row after the failure.
  std::size_t bytes = 0;
  std::uint64_t stream_id = 0;
  // Reserved bytes plus free device memory at the time of the failure.
  std::optional<std::size_t> capacity = std::nullopt;
};

struct ReservedBytesSample {
  std::size_t row = 0;  // The first row to which `bytes` applies.
  std::size_t bytes = 0;
};

struct TraceMetadata {
  Format format = Format::kTrace;
  std::size_t prefix_row_count = 0;  // Rows that allocate the blocks that predate the log.
  std::vector<FailedRequest> failures;
  bool is_failed_request_a_row = false;  // The trace's last row is the last failed request.

  // The requests that `host_overflow` served.
  std::size_t overflow_count = 0;
  std::size_t overflow_bytes = 0;
  std::size_t first_overflow_row = 0;  // The index of the first row after it.

  // Set for PyTorch's files and failure snapshots. A profile has no blocks.
  std::vector<ReservedBytesSample> reserved_samples;
  std::size_t peak_held_bytes = 0;
  std::vector<SnapshotBlock> blocks;  // At the time of the snapshot.

  // Set for failure snapshots only.
  std::string device_name;
  std::string explanation;
  Statistics statistics;
  std::vector<std::pair<std::string, std::uint64_t>> slow_path_stages;
  std::vector<std::string> attempted_stages;
};

}  // namespace millpond::bench
