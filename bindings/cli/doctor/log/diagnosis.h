#pragma once

#include <optional>
#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// Finds the first fatal failure in a file or pipe, and ranks its causes. Returns nullopt if the
// input is empty. Throws Error (kInvalidArgument) if it is not text.
std::optional<Report> DiagnoseLog(int descriptor, const std::string& name);

}  // namespace millpond::doctor
