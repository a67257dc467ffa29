#pragma once

#include <string>
#include <vector>

#include "millpond/control.h"

namespace millpond::cli {

// Returns the Prometheus text format, version 0.0.4.
std::string FormatMetrics(const std::vector<ProcessStatus>& processes);

}  // namespace millpond::cli
