#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "bindings/cli/report/report_data.h"

namespace millpond::bench {

// Returns the keys that `report --json` shares with the page: moment, holders, slow_path_stages and
// failed_request_replay.
nlohmann::ordered_json SummarizeReport(const Trace& trace, const ReportData& report);

// Returns a self-contained HTML document.
std::string MakePage(const std::string& title, const Trace& trace, const Setup& setup,
                     const ReportData& report);

}  // namespace millpond::bench
