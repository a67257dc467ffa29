// Replays a trace on the emulator and collects the data that a report shows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/replay/replay.h"
#include "bindings/cli/report/series.h"

namespace millpond::bench {

struct AllocatorRun {
  std::string allocator;
  RunResult run_result;
  Series held_bytes;
};

struct UnavailableAllocator {
  std::string allocator;
  std::string reason;
};

struct StageHistory {
  std::string name;
  std::uint64_t count = 0;
  std::size_t first_row = 0;
  std::size_t last_row = 0;
  Series runs;
};

// The state of Millpond's pool at the trace row that the report details.
struct PoolState {
  enum class Kind { kPeak, kFailure, kRecordedFailure };

  Kind kind = Kind::kPeak;
  std::size_t rows_done = 0;
  Statistics statistics;
  std::vector<SnapshotBlock> blocks;
};

struct ReportData {
  Series live_bytes;
  Series recorded_held_bytes;
  PoolState pool_state;
  std::vector<StageHistory> stages;
  // Of Millpond's replay, under `host_overflow`.
  std::uint64_t overflow_allocations = 0;
  std::size_t peak_overflow_bytes = 0;
  std::vector<AllocatorRun> runs;  // Millpond's is first. Empty for a failure snapshot.
  std::vector<UnavailableAllocator> unavailable_allocators;
  // Millpond's replay, at the recorded device capacity, up to and including the last request that
  // failed in the recorded run.
  std::optional<RunResult> failed_request_replay;
};

// `baselines` run with default options; an empty list selects all that are available. A failure
// snapshot is not replayed: it has a pool state but no rows.
ReportData CollectReportData(const Trace& trace, const Setup& setup,
                             const std::vector<std::string>& baselines);

}  // namespace millpond::bench
