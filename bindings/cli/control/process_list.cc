#include "bindings/cli/control/process_list.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/formats.h"
#include "allocator/base/text.h"
#include "bindings/cli/results.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

using internal::SanitizeText;

// The table shows only this much of the clients. The JSON has all of it.
constexpr std::size_t kMaxListedClientCount = 3;
constexpr std::size_t kMaxListedNameBytes = 40;

std::string FormatClientsCell(std::vector<ClientStatus> clients) {
  std::ranges::stable_sort(clients, std::greater(), &ClientStatus::live_bytes);
  std::string text;
  for (std::size_t i = 0; i < std::min(clients.size(), kMaxListedClientCount); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "",
                    SanitizeText(clients[i].name.substr(0, kMaxListedNameBytes)), " ",
                    FormatSize(clients[i].live_bytes));
  }
  if (clients.size() > kMaxListedClientCount) {
    absl::StrAppend(&text, ", ", clients.size() - kMaxListedClientCount, " more");
  }
  return text.empty() ? "-" : text;
}

std::string FormatPoolCells(const PoolStatus& pool) {
  const Statistics& statistics = pool.statistics;
  std::string text = absl::StrFormat(
      "%4d %4s %12s %12s %12s %12s %8d  %s\n", pool.id,
      pool.is_pinned_host ? "host" : std::to_string(pool.device), FormatSize(statistics.live_bytes),
      FormatSize(statistics.cached_bytes), FormatSize(statistics.held_bytes),
      pool.limit_bytes ? FormatSize(*pool.limit_bytes) : "-", statistics.failures,
      FormatClientsCell(pool.clients));
  if (!pool.recent_failures.empty()) {
    const FailureRecord& failure = pool.recent_failures.back();
    const double age_seconds = std::difftime(std::time(nullptr), failure.unix_time_seconds);
    absl::StrAppendFormat(&text, "%9s%.0f s ago: %s\n", "", std::max(age_seconds, 0.0),
                          SanitizeText(failure.summary));
  }
  return text;
}

Json DescribeOptionalSize(std::optional<std::size_t> bytes) {
  return bytes ? Json(*bytes) : Json();
}

Json DescribePoolStatus(const ProcessStatus& process, const PoolStatus& pool) {
  Json result = {{"pid", process.pid},
                 {"name", process.name},
                 {"pool", pool.id},
                 {"is_default", pool.is_default},
                 {"memory", GetMemoryName(pool)},
                 {"device", pool.device},
                 {"device_uuid", pool.device_uuid},
                 {"limit_bytes", DescribeOptionalSize(pool.limit_bytes)},
                 {"quota_bytes", DescribeOptionalSize(pool.quota_bytes)}};
  const auto add_value = [&](const char* key, auto value) { result[key] = value; };
  internal::ForEachStatistic(pool.statistics, add_value);
  internal::ForEachHostStatistic(pool.statistics, add_value);
  for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
    const auto stage = static_cast<SlowPathStage>(i);
    result["slow_path_stages"][std::string(Name(stage))] = pool.statistics.count(stage);
  }
  result["uses_plain_segments"] = pool.statistics.backing == Backing::kSegments;
  result["clients"] = Json::array();
  for (const ClientStatus& client : pool.clients) {
    result["clients"].push_back({{"name", client.name},
                                 {"live_bytes", client.live_bytes},
                                 {"peak_live_bytes", client.peak_live_bytes},
                                 {"allocations", client.allocations}});
  }
  result["recent_failures"] = Json::array();
  for (const FailureRecord& failure : pool.recent_failures) {
    result["recent_failures"].push_back({{"unix_time_seconds", failure.unix_time_seconds},
                                         {"requested_bytes", failure.requested_bytes},
                                         {"summary", failure.summary}});
  }
  return result;
}

}  // namespace

const char* GetStateName(ProcessStatus::State state) {
  static constexpr std::array kNames = {"running", "stopped", "unresponsive", "incompatible"};
  return kNames.at(static_cast<std::size_t>(state));
}

const char* GetMemoryName(const PoolStatus& pool) {
  return pool.is_pinned_host ? "pinned_host" : "device";
}

std::string FormatProcessTable(const std::vector<ProcessStatus>& processes) {
  std::string table =
      absl::StrFormat("%8s %-15s %4s %4s %12s %12s %12s %12s %8s  %s\n", "PID", "NAME", "POOL",
                      "GPU", "ALLOCATED", "CACHED", "RESERVED", "LIMIT", "FAILURES", "CLIENTS");
  for (const ProcessStatus& process : processes) {
    const std::string prefix =
        absl::StrFormat("%8d %-15s ", process.pid, SanitizeText(process.name));
    for (const PoolStatus& pool : process.pools) table += prefix + FormatPoolCells(pool);
    if (!process.pools.empty()) continue;
    const bool is_running = process.state == ProcessStatus::State::kRunning;
    table += prefix + (is_running ? "no pools" : GetStateName(process.state)) + "\n";
  }
  return table;
}

std::string FormatProcessJson(const std::vector<ProcessStatus>& processes) {
  Json result = {{"pools", Json::array()}, {"processes", Json::array()}};
  for (const ProcessStatus& process : processes) {
    result["processes"].push_back(
        {{"pid", process.pid}, {"name", process.name}, {"state", GetStateName(process.state)}});
    for (const PoolStatus& pool : process.pools)
      result["pools"].push_back(DescribePoolStatus(process, pool));
  }
  // ASCII only, so that no name can send a control sequence to a terminal.
  return result.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace millpond::cli
