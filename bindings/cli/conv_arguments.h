#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "bindings/cli/commands.h"

namespace millpond::cli {

// The flags of `millpond bench conv`.
class ConvArguments {
 public:
  static constexpr const char* kGroup = "Conv workloads";

  void AddTo(CLI::App& command);
  // Appends the selected workloads to `plan`. Throws Error (kInvalidArgument) for invalid flags.
  void FillPlan(BenchPlan& plan) const;

 private:
  std::vector<std::string> networks_;
  std::vector<std::string> kinds_;
  std::optional<int> batch_;
  std::vector<int> resolutions_;
  std::optional<std::string> workspace_cap_;
  std::optional<std::string> trace_output_path_;
  bool should_skip_largest_batch_ = false;
};

}  // namespace millpond::cli
