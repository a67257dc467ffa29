// `millpond fit -- COMMAND`, which measures a program by running it on an emulated device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "bindings/cli/launch.h"
#include "bindings/cli/results.h"

namespace millpond::cli {

inline constexpr const char* kBatchPlaceholder = "{batch}";

struct ProgramFit {
  std::vector<std::string> command;
  std::string options;
  emulator::Config emulation;
  std::optional<std::size_t> capacity_bytes;
  std::int64_t min_batch = 1;
  std::int64_t max_batch = 1 << 20;
};

bool HasBatchPlaceholder(const std::vector<std::string>& command);

// Runs the command once, or searches for the largest batch if it contains kBatchPlaceholder.
Json RunProgramFit(const ProgramFit& fit);
std::string FormatProgramFit(const Json& result);

}  // namespace millpond::cli
