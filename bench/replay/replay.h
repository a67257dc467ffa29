#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "bench/allocators/allocator.h"
#include "bench/testbed/testbed.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// The allocator and device on which a trace is replayed.
struct Setup {
  AllocatorConfig allocator;
  bool is_emulated = true;
  emulator::Config emulation;
  // Free device memory in bytes. If unset, the emulator's default or all free memory of the GPU.
  std::optional<std::size_t> capacity;
  // Called periodically with a status message.
  std::function<void(const std::string&)> report_progress = [](const std::string&) {};

  std::unique_ptr<Testbed> MakeTestbed() const;
};

struct RunResult {
  std::string device_name;
  std::optional<std::string> failure;  // The out-of-memory message, if the run failed.
  std::size_t rows_done = 0;
  std::size_t peak_held_bytes = 0;
  std::size_t peak_address_bytes = 0;  // Reserved address space. Emulator only.
  // The allocator's driver calls. Unset if neither the allocator nor the testbed counts them.
  std::optional<emulator::Counts> counts;
  std::uint64_t second_half_memory_calls = 0;
  double second_half_microseconds = 0;  // Modelled.
  bool ignores_streams = false;
  ViolationSummary violations;
};

// Records the measurements of a run in a RunResult.
class RunRecorder {
 public:
  RunRecorder(Testbed& testbed, RunResult& run_result);

  // Runs `body`. If it throws Error (kOutOfMemory), stores the message in RunResult::failure.
  void RunAndRecordOutOfMemory(const std::function<void()>& body);
  void RecordMidpoint(const Allocator& allocator) { first_half_counts_ = ReadCounts(&allocator); }
  // `allocator` is null if its construction failed.
  void RecordEnd(const Allocator* allocator);

 private:
  std::optional<emulator::Counts> ReadCounts(const Allocator* allocator);

  Testbed& testbed_;
  RunResult& run_result_;
  std::optional<emulator::Counts> first_half_counts_;
};

// Receives callbacks during Replay.
class ReplayObserver {
 public:
  virtual ~ReplayObserver() = default;
  // `block` is the row's block, or null for a step row.
  virtual void AfterRow(std::size_t row, const void* block, Allocator& allocator) = 0;
  // Called before the remaining blocks are freed.
  virtual void AfterFailure(std::size_t row, Allocator& allocator) = 0;
};

// Replays `trace` with correct synchronization and a kernel on every block.
RunResult Replay(const Trace& trace, const Setup& setup, ReplayObserver* observer = nullptr);

// Nanoseconds for an allocation or a free.
struct Timing {
  double mean_ns = 0;  // Thread CPU time, in the fastest pass.
  double p999_ns = 0;  // The lowest 99.9th percentile of any pass. Includes one clock read.
};
// Replays only the allocator calls, repeatedly. Throws Error (kOutOfMemory) if a pass does not fit.
Timing TimeWarmCalls(const Trace& trace, Setup setup);

// The minimum capacity at which the trace completes, to within 1 / `precision_divisor`. Success
// is not monotonic in capacity, so a smaller one may also complete.
struct Fit {
  std::size_t capacity = 0;
  RunResult run_result;  // At `capacity`. Its `failure` is set if no capacity completes.
};
Fit FindFit(const Trace& trace, Setup setup, std::size_t precision_divisor = 10000);

}  // namespace millpond::bench
