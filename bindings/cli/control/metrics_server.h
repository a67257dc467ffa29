#pragma once

#include <functional>
#include <string>

namespace millpond::cli {

// Serves GET /metrics at `address`, which is [HOST:]PORT, until the process is terminated. It
// prints the URL first, with the actual port if PORT is 0.
void ServeMetrics(const std::string& address, std::function<std::string()> collect_metrics);

}  // namespace millpond::cli
