#pragma once

#include <CLI/CLI.hpp>

#include "bindings/cli/launch.h"

namespace millpond::cli {

// The flags of `millpond run`.
class RunArguments {
 public:
  void AddTo(CLI::App& command);
  LaunchConfig MakeLaunchConfig() const;

 private:
  LaunchConfig launch_config_;
  std::optional<std::string> capacity_;
  emulator::Config emulation_;
  bool without_millpond_ = false;
  bool no_virtual_memory_ = false;
  double deadlock_timeout_seconds_ = kDefaultDeadlockTimeoutSeconds;
};

}  // namespace millpond::cli
