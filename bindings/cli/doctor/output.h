// Formats a report. Both formats are free of terminal control sequences.
#pragma once

#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::cli {

std::string FormatReportJson(const doctor::Report& report);
std::string FormatReportText(const doctor::Report& report);

}  // namespace millpond::cli
