#pragma once

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "millpond/control.h"

namespace millpond::cli {

// The subcommands for running processes: ps, set, trim, snapshot and metrics.
class ControlCommands {
 public:
  void AddTo(CLI::App& app);
  // Returns false if the parsed subcommand is none of them.
  bool RunIfParsed() const;

 private:
  std::chrono::milliseconds GetTimeout(double default_seconds) const;
  std::vector<ProcessStatus> ListSelectedProcesses() const;
  void RunPs() const;
  void RunSet() const;
  void RunTrim() const;
  void RunSnapshot() const;
  void RunMetrics() const;

  std::vector<std::pair<const CLI::App*, void (ControlCommands::*)() const>> subcommands_;
  std::vector<int> selected_pids_;
  int pid_ = 0;
  std::optional<double> timeout_seconds_;
  bool should_watch_ = false;
  double interval_seconds_ = 1;
  bool should_print_json_ = false;
  std::vector<std::string> settings_;
  std::optional<std::uint64_t> pool_id_;
  std::string output_path_;
  std::optional<std::string> listen_address_;
};

}  // namespace millpond::cli
