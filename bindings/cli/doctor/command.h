#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include "bindings/cli/exit_status.h"

namespace millpond::cli {

class DoctorCommand {
 public:
  const CLI::App& AddTo(CLI::App& app);
  ExitStatus Run() const;

 private:
  std::optional<std::string> log_path_;
  bool should_check_machine_ = false;
  bool should_print_json_ = false;
  double timeout_seconds_ = 30;
};

}  // namespace millpond::cli
