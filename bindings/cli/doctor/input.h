#pragma once

#include <optional>
#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::cli {

// Diagnoses the log at `path`, or else the one on standard input. Returns nullopt if there is
// neither.
std::optional<doctor::Report> DiagnoseInput(const std::optional<std::string>& path);

}  // namespace millpond::cli
