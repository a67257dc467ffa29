#include "bindings/cli/fit/program_fit.h"

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <map>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "allocator/base/errors.h"
#include "allocator/platform/child_process.h"
#include "allocator/platform/file.h"
#include "bench/emulator/shared_device.h"
#include "bindings/cli/fit/batch_search.h"
#include "millpond/options.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

constexpr std::size_t kAmpleCapacityBytes = 1024 * kGiB;
constexpr long kProgramOutputTailBytes = 4096;
// A quota in MILLPOND_OPTIONS would hide what the job needs.
constexpr const char* kNoQuotaOptions = "limit=default,fraction=1,";

struct ProgramRun {
  std::size_t capacity_bytes = 0;
  int exit_status = 0;
  std::size_t peak_bytes = 0;
  std::uint64_t violation_count = 0;
  std::string output_tail;
};

std::string ReadOutputTail(std::FILE* file) {
  if (std::fseek(file, -kProgramOutputTailBytes, SEEK_END) != 0) std::fseek(file, 0, SEEK_SET);
  std::string text(kProgramOutputTailBytes, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file));
  return text;
}

// Without a batch the program's output goes to stderr. With one, only its tail is kept.
ProgramRun RunProgram(const ProgramFit& fit, std::size_t capacity_bytes,
                      std::optional<std::int64_t> batch) {
  LaunchConfig launch_config{
      .command = fit.command, .options = kNoQuotaOptions + fit.options, .emulation = fit.emulation};
  launch_config.emulation->capacity = capacity_bytes;
  launch_config.emulation->deadlock_timeout =
      std::chrono::seconds(static_cast<int>(kDefaultDeadlockTimeoutSeconds));
  launch_config.emulated_device_path = emulator::SharedDevice::Create(*launch_config.emulation);
  const internal::UniqueFile output(batch ? std::tmpfile() : nullptr, std::fclose);
  if (batch) {
    if (output == nullptr)
      throw std::system_error(errno, std::generic_category(), "Cannot create a temporary file");
    for (std::string& argument : launch_config.command) {
      absl::StrReplaceAll({{kBatchPlaceholder, std::to_string(*batch)}}, &argument);
    }
  }
  const int exit_status = internal::RunChildProcess(batch ? output.get() : stderr,
                                                    [&] { return ExecCommand(launch_config); });
  const emulator::SharedDevice::Totals totals =
      emulator::SharedDevice::ReadTotals(*launch_config.emulated_device_path);
  return {capacity_bytes, exit_status, totals.peak_bytes, totals.violation_count,
          batch ? ReadOutputTail(output.get()) : ""};
}

Json DescribeProgramRun(const ProgramRun& run) {
  return {{"device", "emulated"},
          {"capacity_bytes", run.capacity_bytes},
          {"completed", run.exit_status == 0},
          {"exit_status", run.exit_status},
          {"peak_device_bytes", run.peak_bytes},
          {"violations", run.violation_count}};
}

Json SearchProgramBatch(const ProgramFit& fit) {
  Json runs = Json::array();
  const auto run_and_log = [&](std::int64_t batch, std::size_t capacity_bytes) {
    ProgramRun run = RunProgram(fit, capacity_bytes, batch);
    std::cerr << absl::StrFormat("millpond: batch %d on %s: exit status %d, peak %s\n", batch,
                                 FormatSize(capacity_bytes), run.exit_status,
                                 FormatSize(run.peak_bytes));
    runs.emplace_back(DescribeProgramRun(run))["batch"] = batch;
    return run;
  };
  std::map<std::int64_t, ProgramRun> runs_by_batch;
  const auto run_batch = [&](std::int64_t batch) {
    const ProgramRun& run = runs_by_batch[batch] = run_and_log(batch, *fit.capacity_bytes);
    return run.exit_status == 0 ? std::optional(run.peak_bytes) : std::nullopt;
  };
  const std::optional<std::int64_t> largest =
      FindLargestBatch({fit.min_batch, fit.max_batch, *fit.capacity_bytes, run_batch});

  Json result = DescribeProgramRun(runs_by_batch.at(largest.value_or(fit.min_batch)));
  result["largest_batch"] = largest ? Json(*largest) : Json();
  if (largest != fit.max_batch) {
    // The exit status does not tell whether memory was the cause. A run with ample memory does.
    const std::int64_t next_batch = largest ? *largest + 1 : fit.min_batch;
    const ProgramRun next = run_and_log(next_batch, kAmpleCapacityBytes);
    if (next.exit_status != 0) std::cerr << next.output_tail;
    result["next_batch"] = runs.back();
  }
  result["runs"] = std::move(runs);
  return result;
}

std::string FormatNextBatch(const Json& result) {
  if (!result.contains("next_batch")) return "That is --max-batch, so a larger batch may fit.\n";
  const Json& next = result["next_batch"];
  const auto batch = next["batch"].get<std::int64_t>();
  if (next["completed"] == true) {
    return absl::StrFormat("Batch %d needs %s.\n", batch, FormatSize(next["peak_device_bytes"]));
  }
  return absl::StrFormat(
      "Batch %d also fails on %s, with exit status %d, so the capacity is not the cause. Its "
      "output is above.\n",
      batch, FormatSize(next["capacity_bytes"]), next["exit_status"].get<int>());
}

}  // namespace

bool HasBatchPlaceholder(const std::vector<std::string>& command) {
  return std::ranges::any_of(command, [](const std::string& argument) {
    return absl::StrContains(argument, kBatchPlaceholder);
  });
}

Json RunProgramFit(const ProgramFit& fit) {
  Options::FromEnvironment().With(kNoQuotaOptions + fit.options);
  const bool is_search = HasBatchPlaceholder(fit.command);
  if (is_search && !fit.capacity_bytes) {
    ThrowInvalidArgument(
        "The command contains {batch}, so --capacity must give the device's size.");
  }
  if (fit.min_batch > fit.max_batch) ThrowInvalidArgument("--min-batch exceeds --max-batch.");
  std::cerr << "millpond: the emulator computes no values, so files that the command writes, such "
               "as checkpoints, are invalid.\n";
  if (is_search) return SearchProgramBatch(fit);
  return DescribeProgramRun(
      RunProgram(fit, fit.capacity_bytes.value_or(kAmpleCapacityBytes), std::nullopt));
}

std::string FormatProgramFit(const Json& result) {
  const std::size_t peak_bytes = result["peak_device_bytes"];
  const std::string capacity = FormatSize(result["capacity_bytes"]);
  std::string text;
  if (result.contains("largest_batch")) {
    text =
        result["completed"] == true
            ? absl::StrFormat("The largest batch on %s is %d, with a peak of %s (emulated).\n",
                              capacity, result["largest_batch"].get<std::int64_t>(),
                              FormatSize(peak_bytes))
            : absl::StrFormat(
                  "The first batch does not complete on %s (emulated). --min-batch selects it.\n",
                  capacity);
    text += FormatNextBatch(result);
  } else if (result["completed"] == false) {
    text = absl::StrFormat(
        "The command failed on %s with exit status %d, after a peak of %s (emulated).\n", capacity,
        result["exit_status"].get<int>(), FormatSize(peak_bytes));
  } else if (peak_bytes == 0) {
    text = "The command used no device memory.\n";
  } else {
    text = absl::StrFormat(
        "The command needs %s per GPU, plus each process's CUDA context (emulated).\n",
        FormatSize(peak_bytes));
    if (peak_bytes > kAmpleCapacityBytes / 4) {
      text += "It may size its allocations from the free memory. If so, pass --capacity.\n";
    }
  }
  if (result["violations"] != 0) {
    text += "The emulator reported violations. `millpond run --emulate` prints them.\n";
  }
  return text;
}

}  // namespace millpond::cli
