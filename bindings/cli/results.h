// Converts run results to JSON, and formats that JSON as a text table.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "bench/replay/replay.h"

namespace millpond::cli {

using Json = nlohmann::ordered_json;

Json DescribeRun(const bench::Trace& trace, const bench::Setup& setup,
                 const bench::RunResult& run_result);

std::string FormatJsonLine(const Json& result);
std::string FormatTable(const Json& result);

}  // namespace millpond::cli
