#include "bindings/cli/commands.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "bench/trace/csv.h"
#include "bench/trace/read.h"

namespace millpond::cli {
namespace {

// Timing repeats the trace many times, so the emulated capacity is raised to avoid failures.
void AddTiming(Json& result, const bench::Trace& trace, bench::Setup setup) {
  if (result["completed"] == false) return;
  if (setup.is_emulated)
    setup.capacity = std::max(setup.capacity.value_or(0), 64 * trace.peak_live_bytes);
  try {
    const bench::Timing timing = bench::TimeWarmCalls(trace, setup);
    result["ns_per_op"] = timing.mean_ns;
    result["ns_p999"] = timing.p999_ns;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
    result["ns_per_op"] = result["ns_p999"] = nullptr;
  }
}

Json RunConvWorkload(const BenchPlan& plan, const bench::ConvWorkload& workload,
                     const bench::Setup& setup) {
  const bench::ConvRunResult run = bench::RunConv(workload, setup);
  Json result = DescribeRun(run.trace, setup, run.run_result);
  result["batch"] = workload.batch;
  result["convolutions"] = run.convolutions.calls;
  result["fallbacks"] = run.convolutions.fallbacks;
  AddTiming(result, run.trace, setup);
  if (!setup.is_emulated && !run.run_result.failure)
    result["step_ms"] = bench::TimeStepMilliseconds(workload, setup);
  // BFC initializes a table of 1/32 of the capacity in every run, so the search would take minutes.
  const bool is_too_slow = setup.allocator.name == "tf-bfc" && plan.allocators.empty();
  if (plan.should_find_largest_batch && !is_too_slow)
    result["largest_batch"] = bench::FindLargestBatch(workload, setup, !run.run_result.failure);
  return result;
}

void SaveTrace(const BenchPlan& plan, const bench::Setup& setup) {
  const bench::ConvRunResult run = bench::RunConv(plan.workloads.at(0), setup);
  if (run.run_result.failure) throw Error(ErrorCode::kOutOfMemory, *run.run_result.failure);
  bench::WriteCsvTrace(run.trace, *plan.trace_output_path);
}

}  // namespace

void ShowProgress(const std::string& text) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K" << text << std::flush;
}

void PrintResult(const std::string& text) {
  ShowProgress("");
  if (!(std::cout << text << std::flush))
    throw std::runtime_error("The result could not be written.");
}

double ValidateTimeoutSeconds(double seconds) {
  if (std::isnan(seconds))
    throw Error(ErrorCode::kInvalidArgument, "The timeout needs a number of seconds, not NaN.");
  return seconds;
}

bench::Trace OpenTrace(const std::string& path, std::optional<std::size_t> gpu) {
  ShowProgress("reading");
  bench::Trace trace = bench::ReadTrace(path, gpu);
  ShowProgress("");
  for (const std::string& warning : trace.warnings) {
    std::cerr << "millpond: warning: " << (path == "-" ? "/dev/stdin" : path) << ": " << warning
              << ".\n";
  }
  return trace;
}

Json RunReplayCommand(const bench::Trace& trace, const bench::Setup& setup, bool should_time) {
  Json result = DescribeRun(trace, setup, bench::Replay(trace, setup));
  if (should_time) AddTiming(result, trace, setup);
  return result;
}

Json RunFitCommand(const bench::Trace& recorded, bench::Setup setup) {
  const bench::FailedRequest* failure = bench::FindFinalFailure(recorded);
  std::optional<bench::Trace> truncated;
  if (failure != nullptr) truncated = bench::TruncateAtFailure(recorded, *failure);
  const bench::Trace& trace = truncated ? *truncated : recorded;
  const bench::Fit fit = bench::FindFit(trace, setup);
  setup.capacity = fit.capacity;
  Json result = DescribeRun(trace, setup, fit.run_result);
  if (!fit.run_result.failure) {
    result["min_capacity_bytes"] = fit.capacity;
    result["is_lower_bound"] = failure != nullptr;
  }
  if (failure != nullptr) result["failed_request_bytes"] = failure->bytes;
  return result;
}

Json RunBenchCommand(const BenchPlan& plan, const bench::Setup& setup) {
  Json report = {{"results", Json::array()},
                 {"unavailable", Json::array()},
                 {"unavailable_reasons", Json::object()}};
  std::vector<std::string> allocators = plan.allocators;
  if (allocators.empty()) {
    const std::unique_ptr<bench::Testbed> testbed = setup.MakeTestbed();
    for (const std::string_view name : bench::kAllocatorNames) {
      if (const auto reason = bench::GetUnavailableReason(name)) {
        report["unavailable"].push_back(name);
        report["unavailable_reasons"][std::string(name)] = *reason;
      } else {
        allocators.emplace_back(name);
      }
    }
  }
  const auto for_each_allocator = [&](const std::string& workload, const auto& run) {
    for (const std::string& name : allocators) {
      bench::Setup allocator_setup = setup;
      allocator_setup.allocator.name = name;
      if (name != "millpond") allocator_setup.allocator.options.clear();
      allocator_setup.report_progress = [&](const std::string& text) {
        setup.report_progress(absl::StrCat(workload, ", ", name, ": ", text));
      };
      Json result = {{"workload", workload}};
      result.update(run(allocator_setup));
      report["results"].push_back(std::move(result));
    }
  };

  if (plan.trace_output_path) SaveTrace(plan, setup);
  for (const bench::ConvWorkload& workload : plan.workloads) {
    const std::string_view kind = bench::kConvKindNames.at(static_cast<std::size_t>(workload.kind));
    for_each_allocator(std::string(workload.network.name).append("-").append(kind),
                       [&](const bench::Setup& allocator_setup) {
                         return RunConvWorkload(plan, workload, allocator_setup);
                       });
  }
  for (const std::string& path : plan.traces) {
    const bench::Trace trace = OpenTrace(path, plan.gpu);
    for_each_allocator(std::filesystem::path(path).stem(),
                       [&](const bench::Setup& allocator_setup) {
                         return RunReplayCommand(trace, allocator_setup, /*should_time=*/true);
                       });
  }
  return report;
}

}  // namespace millpond::cli
