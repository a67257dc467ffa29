#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "bindings/cli/exit_status.h"

namespace millpond::cli {

class ReportCommand {
 public:
  const CLI::App& AddTo(CLI::App& app);
  ExitStatus Run() const;

 private:
  std::string trace_path_;
  std::string output_path_;
  std::optional<std::string> capacity_;
  std::string options_;
  std::vector<std::string> baselines_;
  std::optional<std::size_t> gpu_;
  bool should_print_json_ = false;
};

}  // namespace millpond::cli
