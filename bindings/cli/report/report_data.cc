#include "bindings/cli/report/report_data.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "allocator/base/formats.h"
#include "allocator/platform/process.h"
#include "bench/emulator/load.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

// BFC uses 8 bytes of host memory per 256 bytes of a region, and doubles the size of each new
// region.
constexpr std::size_t kBfcDeviceBytesPerHostByte = 32;
constexpr std::size_t kBfcReservedPerAllocatedByte = 3;
constexpr std::size_t kMaxBfcHostBytes = 4 * kGiB;

class ReservedBytesObserver : public ReplayObserver {
 public:
  explicit ReservedBytesObserver(const Trace& trace) : held_bytes_(trace.rows.size()) {}

  void AfterRow(std::size_t row, const void* /*block*/, Allocator& /*allocator*/) override {
    held_bytes_.UpdateMax(row, emulator_.ReadUsage(0).held_bytes);
  }
  void AfterFailure(std::size_t /*row*/, Allocator& /*allocator*/) override {}

  const Series& held_bytes() const { return held_bytes_; }

 private:
  emulator::Emulator& emulator_ = emulator::Load();
  Series held_bytes_;
};

class PoolObserver final : public ReservedBytesObserver {
 public:
  PoolObserver(const Trace& trace, ReportData& report)
      : ReservedBytesObserver(trace), trace_(trace), report_(report), slots_(trace.slot_count) {
    for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
      report.stages.push_back({.name = std::string(internal::kStoredStageNames.at(i)),
                               .runs = Series(trace.rows.size())});
    }
  }

  void AfterRow(std::size_t row, const void* block, Allocator& allocator) override {
    ReservedBytesObserver::AfterRow(row, block, allocator);
    const Row& trace_row = trace_.rows[row];
    if (trace_row.op == Op::kAlloc) slots_[trace_row.slot] = {AddressOf(block), row};
    if (trace_row.op == Op::kFree) slots_[trace_row.slot] = {};
    RecordStageCounts(row, *allocator.pool());
    if (row + 1 == report_.pool_state.rows_done) CapturePoolState(*allocator.pool());
  }

  void AfterFailure(std::size_t row, Allocator& allocator) override {
    RecordStageCounts(row, *allocator.pool());
    report_.pool_state = {PoolState::Kind::kFailure, row};
    CapturePoolState(*allocator.pool());
  }

 private:
  void RecordStageCounts(std::size_t row, const Pool& pool) {
    const Statistics statistics = pool.statistics();
    report_.overflow_allocations = statistics.overflow_allocations;
    report_.peak_overflow_bytes = statistics.peak_overflow_bytes;
    for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
      StageHistory& stage = report_.stages[i];
      if (statistics.slow_path_stages.at(i) == stage.count) continue;
      if (stage.count == 0) stage.first_row = row;
      stage.last_row = row;
      stage.runs.AddValue(row, statistics.slow_path_stages.at(i) - stage.count);
      stage.count = statistics.slow_path_stages.at(i);
    }
  }

  void CapturePoolState(const Pool& pool) {
    const absl::flat_hash_map<std::uint64_t, std::size_t> rows(slots_.begin(), slots_.end());
    const Snapshot snapshot = pool.snapshot();
    report_.pool_state.statistics = snapshot.statistics;
    for (const BlockInfo& info : snapshot.blocks) {
      if (info.location != BlockLocation::kDevice) continue;
      SnapshotBlock block{info.address, info.size, info.requested, info.state};
      if (info.state == BlockState::kLive) {
        const std::size_t row = rows.at(info.address);
        block.stream_id = trace_.stream_ids[trace_.rows[row].stream];
        block.label = trace_.GetLabel(row);
      }
      report_.pool_state.blocks.push_back(block);
    }
  }

  const Trace& trace_;
  ReportData& report_;
  std::vector<std::pair<std::uint64_t, std::size_t>> slots_;  // An address and its alloc row.
};

void ComputeTraceSeries(const Trace& trace, ReportData& report) {
  report.live_bytes = report.recorded_held_bytes = Series(trace.rows.size());
  const std::vector<ReservedBytesSample>& changes = trace.metadata.reserved_samples;
  auto change = changes.begin();
  std::size_t live_bytes = 0;
  for (std::size_t row = 0; row < trace.rows.size(); ++row) {
    if (trace.rows[row].op == Op::kAlloc) live_bytes += trace.rows[row].bytes;
    if (trace.rows[row].op == Op::kFree) live_bytes -= trace.rows[row].bytes;
    report.live_bytes.UpdateMax(row, live_bytes);
    while (change != changes.end() && change->row <= row) ++change;
    if (change != changes.begin()) report.recorded_held_bytes.UpdateMax(row, change[-1].bytes);
  }
}

Setup MakeAllocatorSetup(const std::string& allocator, const Setup& setup) {
  Setup allocator_setup = setup;
  allocator_setup.allocator.name = allocator;
  if (allocator != "millpond") allocator_setup.allocator.options.clear();
  allocator_setup.report_progress = [allocator, &setup](const std::string& text) {
    setup.report_progress(absl::StrCat(allocator, ": ", text));
  };
  return allocator_setup;
}

void ReplayAllocator(const Trace& trace, const Setup& setup, ReservedBytesObserver&& observer,
                     ReportData& report) {
  setup.report_progress("replaying");
  RunResult run_result = Replay(trace, setup, &observer);
  report.runs.push_back({setup.allocator.name, std::move(run_result), observer.held_bytes()});
}

// A baseline allocator's exception must not prevent the report.
void ReplayBaseline(const Trace& trace, const Setup& setup, ReportData& report) {
  try {
    ReplayAllocator(trace, setup, ReservedBytesObserver(trace), report);
  } catch (const std::exception& error) {
    const auto* millpond_error = dynamic_cast<const Error*>(&error);
    if (millpond_error != nullptr && millpond_error->code() == ErrorCode::kInvalidArgument) throw;
    const std::string message = error.what();
    report.unavailable_allocators.push_back(
        {setup.allocator.name, "it failed with: " + message.substr(0, message.find('\n'))});
  }
}

std::optional<std::string> GetSkipReason(const std::string& baseline, const Trace& trace,
                                         const Setup& setup) {
  if (const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
      auto reason = GetUnavailableReason(baseline)) {
    return reason;
  }
  const std::size_t host_bytes = std::min(setup.capacity.value_or(setup.emulation.capacity),
                                          kBfcReservedPerAllocatedByte * trace.peak_live_bytes) /
                                 kBfcDeviceBytesPerHostByte;
  if (baseline == "tf-bfc" &&
      host_bytes > std::min(kMaxBfcHostBytes, internal::GetHostMemoryBytes() / 4)) {
    return absl::StrCat("it could use ", FormatSize(host_bytes),
                        " of host memory; select it with --allocator");
  }
  return std::nullopt;
}

std::optional<RunResult> ReplayFailedRequest(const Trace& trace, Setup setup) {
  if (trace.metadata.failures.empty()) return std::nullopt;
  const FailedRequest& request = trace.metadata.failures.back();
  if (!request.capacity || request.bytes > kLargestRequest) return std::nullopt;
  setup.capacity = request.capacity;
  return Replay(TruncateAtFailure(trace, request), setup);
}

ReportData ConvertFailureSnapshot(const TraceMetadata& metadata) {
  ReportData report{
      .pool_state = {PoolState::Kind::kFailure, 0, metadata.statistics, metadata.blocks}};
  for (const auto& [name, count] : metadata.slow_path_stages)
    report.stages.push_back({name, count});
  return report;
}

}  // namespace

ReportData CollectReportData(const Trace& trace, const Setup& setup,
                             const std::vector<std::string>& baselines) {
  if (trace.metadata.format == Format::kFailureSnapshot)
    return ConvertFailureSnapshot(trace.metadata);
  ReportData report;
  ComputeTraceSeries(trace, report);
  report.pool_state =
      trace.metadata.failures.empty()
          ? PoolState{PoolState::Kind::kPeak, trace.peak_row + 1}
          : PoolState{PoolState::Kind::kRecordedFailure, trace.metadata.failures.back().row};
  ReplayAllocator(trace, MakeAllocatorSetup("millpond", setup), PoolObserver(trace, report),
                  report);
  report.failed_request_replay = ReplayFailedRequest(trace, MakeAllocatorSetup("millpond", setup));

  for (const std::string_view name : kAllocatorNames) {
    const std::string baseline(name);
    if (baseline == "millpond" ||
        (!baselines.empty() && std::ranges::count(baselines, baseline) == 0))
      continue;
    if (const auto reason =
            baselines.empty() ? GetSkipReason(baseline, trace, setup) : std::nullopt) {
      report.unavailable_allocators.push_back({baseline, *reason});
    } else {
      ReplayBaseline(trace, MakeAllocatorSetup(baseline, setup), report);
    }
  }
  return report;
}

}  // namespace millpond::bench
