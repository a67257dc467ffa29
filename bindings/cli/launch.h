#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/emulator/emulator.h"

namespace millpond::cli {

inline constexpr double kDefaultDeadlockTimeoutSeconds = 600;

struct LaunchConfig {
  std::vector<std::string> command;
  std::string options;
  std::optional<std::string> trace;
  std::optional<emulator::Config> emulation;
  std::optional<std::string> emulated_device_path;  // If the caller has created that device.
  bool should_use_millpond = true;
  bool should_print_summary = false;
  bool should_keep_plain_allocations = false;
};

// Replaces this process with the command (execvp), which keeps its own output, signals and exit
// status. Returns only on failure: 127 if the command is not found, otherwise 126.
int ExecCommand(const LaunchConfig& launch_config);

}  // namespace millpond::cli
