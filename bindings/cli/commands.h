// The implementation of each subcommand, after argument parsing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/conv/bench.h"
#include "bindings/cli/results.h"

namespace millpond::cli {

inline constexpr const char* kTraceHelp =
    "A trace (op,id,bytes,stream), a PyTorch memory snapshot or profiler export, an RMM log or an "
    "oom_snapshot, plain or gzip; - for the standard input";
inline constexpr const char* kGpuHelp =
    "The GPU to read from a PyTorch snapshot or profile [the one that failed, else the busiest]";

// Writes a status line to stderr if that is a terminal. Empty `text` clears the line.
void ShowProgress(const std::string& text);
// Writes `text` to stdout. Throws std::runtime_error if the write fails.
void PrintResult(const std::string& text);

// Throws Error (kInvalidArgument) for NaN, which CLI::Range accepts.
double ValidateTimeoutSeconds(double seconds);

// Reads a trace and prints its warnings to stderr.
bench::Trace OpenTrace(const std::string& path, std::optional<std::size_t> gpu);

Json RunReplayCommand(const bench::Trace& trace, const bench::Setup& setup, bool should_time);
Json RunFitCommand(const bench::Trace& trace, bench::Setup setup);

struct BenchPlan {
  std::vector<std::string> allocators;  // Empty for all that are available.
  std::vector<std::string> traces;
  std::optional<std::size_t> gpu;
  std::vector<bench::ConvWorkload> workloads;
  bool should_find_largest_batch = true;
  std::optional<std::string> trace_output_path;
};
// setup.allocator.options apply to Millpond only. Baseline allocators use their defaults.
Json RunBenchCommand(const BenchPlan& plan, const bench::Setup& setup);

}  // namespace millpond::cli
