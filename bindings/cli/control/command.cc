#include "bindings/cli/control/command.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <iostream>
#include <map>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "allocator/base/errors.h"
#include "bindings/cli/commands.h"
#include "bindings/cli/control/metrics.h"
#include "bindings/cli/control/metrics_server.h"
#include "bindings/cli/control/process_list.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

constexpr double kQueryTimeoutSeconds = 0.5;
constexpr double kChangeTimeoutSeconds = 10;
constexpr const char* kClearScreen = "\033[H\033[2J";

// A pool can exceed its own limit, and the pools on a device can together exceed the quota.
void WarnOfExceededBounds(const std::vector<PoolStatus>& pools) {
  std::map<int, std::size_t> allocated_bytes_by_device;
  for (const PoolStatus& pool : pools) {
    if (pool.is_pinned_host) continue;
    std::size_t& device_bytes = allocated_bytes_by_device[pool.device];
    device_bytes += pool.statistics.live_bytes;
    const bool exceeds_quota = pool.quota_bytes && device_bytes > *pool.quota_bytes;
    const std::optional<std::size_t> bound = exceeds_quota ? pool.quota_bytes : pool.limit_bytes;
    const std::size_t allocated_bytes = exceeds_quota ? device_bytes : pool.statistics.live_bytes;
    if (!bound || allocated_bytes <= *bound) continue;
    std::cerr << absl::StrFormat(
        "millpond: warning: %s is allocated on GPU %d, above the limit of %s. Memory that is in "
        "use is not freed. The pool shrinks as the job frees it, and cannot grow until then.\n",
        FormatSize(allocated_bytes), pool.device, FormatSize(*bound));
  }
}

}  // namespace

void ControlCommands::AddTo(CLI::App& app) {
  const auto add_subcommand = [&](const char* name, const char* description, auto run) {
    CLI::App* command = app.add_subcommand(name, description);
    subcommands_.emplace_back(command, run);
    return command;
  };
  CLI::App* ps =
      add_subcommand("ps", "List running processes and their pools", &ControlCommands::RunPs);
  CLI::App* set = add_subcommand("set", "Change the options and the quota of a running process",
                                 &ControlCommands::RunSet);
  CLI::App* trim =
      add_subcommand("trim", "Release the cache of a running process", &ControlCommands::RunTrim);
  CLI::App* snapshot =
      add_subcommand("snapshot", "Write the blocks of a running process, for report",
                     &ControlCommands::RunSnapshot);
  CLI::App* metrics =
      add_subcommand("metrics", "Print or serve Prometheus metrics", &ControlCommands::RunMetrics);

  const auto add_timeout = [&](CLI::App* command, double default_seconds) {
    command
        ->add_option("--timeout", timeout_seconds_,
                     absl::StrFormat("Seconds to wait for a response [%g]", default_seconds))
        ->check(CLI::Range(0.001, 1e6));
  };
  for (CLI::App* command : {ps, metrics}) {
    command->add_option("PID", selected_pids_, "Only these processes")
        ->check(CLI::Range(1, INT_MAX));
    add_timeout(command, kQueryTimeoutSeconds);
  }
  for (CLI::App* command : {set, trim, snapshot}) {
    command->add_option("PID", pid_, "A process that `millpond ps` lists")
        ->required()
        ->check(CLI::Range(1, INT_MAX));
    add_timeout(command, kChangeTimeoutSeconds);
  }
  CLI::Option* watch = ps->add_flag("--watch", should_watch_, "Refresh until interrupted");
  ps->add_option("--interval", interval_seconds_, "Seconds between refreshes")
      ->check(CLI::Range(0.01, 1e6))
      ->needs(watch)
      ->capture_default_str();
  ps->add_flag("--json", should_print_json_, "Print one JSON object instead of a table");
  set->add_option("OPTIONS", settings_, "Such as limit=2GiB idle_seconds=5")->required();
  snapshot->add_option("-o,--output", output_path_, "A new file")->required()->type_name("FILE");
  snapshot->add_option("--pool", pool_id_, "A pool that `millpond ps` lists [the largest]")
      ->check(CLI::Range(1, INT_MAX));
  metrics
      ->add_option("--listen", listen_address_,
                   "Serve /metrics over HTTP. HOST is 127.0.0.1 by default")
      ->type_name("[HOST:]PORT");
}

bool ControlCommands::RunIfParsed() const {
  const auto found =
      std::ranges::find_if(subcommands_, [](const auto& entry) { return entry.first->parsed(); });
  if (found == subcommands_.end()) return false;
  (this->*found->second)();
  return true;
}

std::chrono::milliseconds ControlCommands::GetTimeout(double default_seconds) const {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(
      ValidateTimeoutSeconds(timeout_seconds_.value_or(default_seconds))));
}

std::vector<ProcessStatus> ControlCommands::ListSelectedProcesses() const {
  return ListProcesses(GetTimeout(kQueryTimeoutSeconds), selected_pids_);
}

void ControlCommands::RunPs() const {
  const std::chrono::duration<double> interval(ValidateTimeoutSeconds(interval_seconds_));
  const bool clears_screen = should_watch_ && isatty(STDOUT_FILENO) != 0;
  while (true) {
    const std::vector<ProcessStatus> processes = ListSelectedProcesses();
    PrintResult(should_print_json_
                    ? FormatProcessJson(processes)
                    : (clears_screen ? kClearScreen : "") + FormatProcessTable(processes));
    if (should_watch_) {
      std::this_thread::sleep_for(interval);
      continue;
    }
    for (const int pid : selected_pids_) {
      if (std::ranges::count(processes, pid, &ProcessStatus::pid) > 0) continue;
      ThrowInvalidArgument(
          absl::StrFormat("Process %d is not a Millpond process of this user.", pid));
    }
    return;
  }
}

void ControlCommands::RunSet() const {
  const ControlResult result =
      SetProcessOptions(pid_, absl::StrJoin(settings_, ","), GetTimeout(kChangeTimeoutSeconds));
  PrintResult(absl::StrFormat("Changed the options, and released %s.\n%s",
                              FormatSize(result.released_bytes),
                              FormatProcessTable({result.process})));
  WarnOfExceededBounds(result.process.pools);
}

void ControlCommands::RunTrim() const {
  const ControlResult result = TrimProcess(pid_, GetTimeout(kChangeTimeoutSeconds));
  std::size_t kept_bytes = 0;
  for (const PoolStatus& pool : result.process.pools) {
    if (!pool.is_pinned_host)
      kept_bytes += pool.statistics.cached_bytes + pool.statistics.pending_bytes;
  }
  PrintResult(absl::StrFormat("Released %s.\n", FormatSize(result.released_bytes)));
  if (kept_bytes == 0) return;
  PrintResult(absl::StrFormat(
      "%s remains cached or pending. It shares pages with allocated blocks, is used by enqueued "
      "work or a graph, is preallocated, or is in cuMemAlloc segments. Another trim "
      "after the job's next allocation may release more.\n",
      FormatSize(kept_bytes)));
}

void ControlCommands::RunSnapshot() const {
  WriteProcessSnapshot(pid_, pool_id_, output_path_, GetTimeout(kChangeTimeoutSeconds));
}

void ControlCommands::RunMetrics() const {
  const auto collect_metrics = [this] { return FormatMetrics(ListSelectedProcesses()); };
  if (listen_address_) {
    GetTimeout(kQueryTimeoutSeconds);  // Rejects an invalid value before the server starts.
    ServeMetrics(*listen_address_, collect_metrics);
  } else {
    PrintResult(collect_metrics());
  }
}

}  // namespace millpond::cli
