#pragma once

#include <CLI/CLI.hpp>

#include "bindings/cli/fit/program_fit.h"

namespace millpond::cli {

// The arguments of `millpond fit -- COMMAND`.
class ProgramArguments {
 public:
  static constexpr const char* kGroup = "With -- COMMAND";

  void AddTo(CLI::App& command);
  // Takes the command after the "--" of `fit`. Returns the count of the arguments before it.
  int ExtractCommand(int argc, char** argv);
  bool has_command() const { return !fit_.command.empty(); }
  // `setup` has the values of the flags that `fit` shares with other subcommands.
  ProgramFit MakeProgramFit(const CLI::App& command, const bench::Setup& setup) const;

 private:
  ProgramFit fit_;
  std::optional<std::string> capacity_;
};

}  // namespace millpond::cli
