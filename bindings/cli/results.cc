#include "bindings/cli/results.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

std::string FormatSizeWithPeakRatio(const Json& result, const char* key) {
  const auto bytes = result[key].get<std::size_t>();
  const auto peak = result["peak_live_bytes"].get<double>();
  if (peak == 0 || result["completed"] == false) return FormatSize(bytes);
  return absl::StrFormat("%s, %.3f times peak live", FormatSize(bytes),
                         static_cast<double>(bytes) / peak);
}

std::string DescribeDevice(const Json& result) {
  return result.contains("capacity_bytes") ? "emulated, " + FormatSize(result["capacity_bytes"])
                                           : result["device_name"].get<std::string>();
}

std::string FormatCell(const Json& result, const char* key) {
  const Json value = result.value(key, Json());
  if (value.is_number_float()) return absl::StrFormat("%.1f", value.get<double>());
  return value.is_null() ? "-" : value.dump();
}

std::string FormatComparisonTable(const Json& report) {
  const Json& results = report["results"];
  std::vector<std::pair<const char*, const char*>> columns = {
      {"Calls", "memory_calls"},   {"2nd half", "memory_calls_second_half"},
      {"Waits", "stream_waits"},   {"ns/call", "ns_per_op"},
      {"99.9% ns", "ns_p999"},     {"Step ms", "step_ms"},
      {"Fallbacks", "fallbacks"},  {"Largest batch", "largest_batch"},
      {"Violations", "violations"}};
  std::erase_if(columns, [&](const auto& column) {
    return std::ranges::none_of(results,
                                [&](const Json& entry) { return entry.contains(column.second); });
  });
  const auto get_width = [](const char* title) {
    return static_cast<int>(std::max<std::size_t>(std::strlen(title), 6) + 2);
  };

  std::string table = absl::StrFormat("Device: %s\n%-18s%12s%12s%8s", DescribeDevice(results[0]),
                                      "", "Peak live", "Peak held", "Ratio");
  for (const auto& [title, key] : columns)
    absl::StrAppendFormat(&table, "%*s", get_width(title), title);
  Json workload;
  for (const Json& result : results) {
    if (std::exchange(workload, result["workload"]) != result["workload"]) {
      absl::StrAppend(&table, "\n", absl::Utf8SafeCHexEscape(workload.get<std::string>()),
                      result.contains("batch") ? ", batch " + FormatCell(result, "batch") : "");
      if (result.contains("recorded_peak_held_bytes")) {
        table += ", recorded peak held " + FormatSize(result["recorded_peak_held_bytes"]);
      }
    }
    absl::StrAppendFormat(&table, "\n  %-16s", result["allocator"].get<std::string>());
    if (result["completed"] == false) {
      absl::StrAppendFormat(&table, "%32s", "did not fit");
    } else {
      absl::StrAppendFormat(&table, "%12s%12s%8.3f", FormatSize(result["peak_live_bytes"]),
                            FormatSize(result["peak_held_bytes"]),
                            result["peak_held_bytes"].get<double>() /
                                std::max(result["peak_live_bytes"].get<double>(), 1.0));
    }
    for (const auto& [title, key] : columns)
      absl::StrAppendFormat(&table, "%*s", get_width(title), FormatCell(result, key));
    if (result["ignores_streams"] == true && result["streams"] > 1) table += "  ignores streams";
  }
  for (const auto& [name, reason] : report["unavailable_reasons"].items()) {
    absl::StrAppend(&table, "\nNot available here: ", name, " (", reason.get<std::string>(), ")");
  }
  return table + "\n";
}

}  // namespace

Json DescribeRun(const bench::Trace& trace, const bench::Setup& setup,
                 const bench::RunResult& run_result) {
  const auto count_or_null = [&](std::uint64_t count) {
    return run_result.counts ? Json(count) : Json();
  };
  const emulator::Counts counts = run_result.counts.value_or(emulator::Counts{});
  Json result = {
      {"allocator", setup.allocator.name},
      {"device", setup.is_emulated ? "emulated" : "cuda"},
      {"device_name", run_result.device_name},
      {"completed", !run_result.failure},
      {"rows", trace.rows.size()},
      {"rows_done", run_result.rows_done},
      {"streams", trace.stream_count},
      {"peak_live_bytes", trace.peak_live_bytes},
      {"peak_held_bytes", run_result.peak_held_bytes},
      {"memory_calls", count_or_null(counts.memory_calls)},
      {"memory_calls_second_half", count_or_null(run_result.second_half_memory_calls)},
      {"host_syncs", count_or_null(counts.host_syncs)},
      {"stream_waits", count_or_null(counts.stream_waits)},
      {"ignores_streams", run_result.ignores_streams},
      {"violations", run_result.violations.count},
      {"violation_examples", run_result.violations.examples},
  };
  if (setup.is_emulated) {
    result["capacity_bytes"] = setup.capacity.value_or(setup.emulation.capacity);
    result["peak_address_bytes"] = run_result.peak_address_bytes;
    result["event_records"] = counts.event_records;
    result["prices"] = setup.emulation.prices == emulator::PriceTable::kA100 ? "a100" : "h100";
    result["modelled_driver_ms"] = counts.modelled_microseconds / 1000;
    result["modelled_driver_ms_second_half"] = run_result.second_half_microseconds / 1000;
    result["stream_queries"] = counts.stream_queries;
  }
  if (trace.metadata.peak_held_bytes > 0) {
    result["recorded_peak_held_bytes"] = trace.metadata.peak_held_bytes;
  }
  if (!trace.warnings.empty()) result["warnings"] = trace.warnings;
  if (run_result.failure) result["failure"] = *run_result.failure;
  return result;
}

std::string FormatJsonLine(const Json& result) {
  // File names and names read from files may be invalid UTF-8.
  return result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string FormatTable(const Json& result) {
  if (result.contains("results")) return FormatComparisonTable(result);
  std::string table;
  const auto add_row = [&](const char* label, const auto&... parts) {
    absl::StrAppendFormat(&table, "%-15s%s\n", label, absl::StrCat(parts...));
  };
  const auto get_number = [&](const char* key) { return result[key].get<std::uint64_t>(); };
  const auto get_string = [&](const char* key) { return result[key].get<std::string>(); };

  add_row("Trace", get_number("rows"), " rows on ", get_number("streams"),
          get_number("streams") == 1 ? " stream" : " streams");
  add_row("Allocator", get_string("allocator"));
  add_row("Device", DescribeDevice(result));
  add_row("Peak live", FormatSize(get_number("peak_live_bytes")));
  add_row("Peak held", FormatSizeWithPeakRatio(result, "peak_held_bytes"));
  if (result.contains("recorded_peak_held_bytes")) {
    add_row("As recorded", FormatSizeWithPeakRatio(result, "recorded_peak_held_bytes"));
  }
  if (result.contains("min_capacity_bytes")) {
    const bool is_lower_bound = result["is_lower_bound"];
    add_row("Min capacity", is_lower_bound ? "at least " : "",
            FormatSizeWithPeakRatio(result, "min_capacity_bytes"), " (",
            get_number("min_capacity_bytes"), " bytes)");
    if (is_lower_bound) {
      add_row("", "The trace ends at a failed request of ",
              FormatSize(get_number("failed_request_bytes")),
              ", which is included. The rest of the job may need more.");
    }
  }
  if (!result["memory_calls"].is_null()) {
    add_row("Memory calls", get_number("memory_calls"), ", of which ",
            get_number("memory_calls_second_half"), " in the second half");
    add_row("Waits", get_number("host_syncs"), " on the host, ", get_number("stream_waits"),
            " between streams");
  }
  if (result.contains("modelled_driver_ms")) {
    add_row("Driver time",
            absl::StrFormat("%.1f ms, modelled with %s call costs",
                            result["modelled_driver_ms"].get<double>(), get_string("prices")));
  }
  if (result.value("ns_per_op", Json()).is_number()) {
    add_row("Warm call",
            absl::StrFormat("%.1f ns; 99.9%% take at most %.0f", result["ns_per_op"].get<double>(),
                            result["ns_p999"].get<double>()));
  }
  add_row("Violations", get_number("violations"),
          result["ignores_streams"] == true ? "; this allocator ignores streams" : "");
  for (const Json& example : result["violation_examples"]) add_row("", example.get<std::string>());
  if (!result.contains("failure")) {
    add_row("Result", "completed");
  } else {
    add_row("Result", "did not fit, after ", get_number("rows_done"), " rows\n\n",
            get_string("failure"));
  }
  return table;
}

}  // namespace millpond::cli
