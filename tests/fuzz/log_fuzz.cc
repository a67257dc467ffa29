// Fuzzes the doctor's log parser, diagnosis and output.
#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "bindings/cli/doctor/log/diagnosis.h"
#include "bindings/cli/doctor/output.h"
#include "tests/fuzz/memory_file.h"
#include "tests/fuzz/require.h"

namespace millpond::fuzz {
namespace {

void CheckQuote(const std::string& quote, std::size_t line_count) {
  REQUIRE(quote.starts_with("line ") && quote.size() < 600);
  REQUIRE(quote.find_first_of("\x1b\n\r") == std::string::npos);
  const std::size_t line = std::stoul(quote.substr(sizeof "line"));
  REQUIRE(line >= 1 && line <= line_count);
}

void CheckFindings(const doctor::Report& report, std::size_t line_count) {
  std::set<doctor::Cause> causes;
  for (const doctor::Finding& finding : report.findings) {
    REQUIRE(causes.insert(finding.cause).second);
    REQUIRE(finding.is_settled == (report.findings.size() == 1));
    REQUIRE(!finding.evidence.empty());
    for (const std::string& quote : finding.evidence) CheckQuote(quote, line_count);
  }
  REQUIRE(report.secondary_errors.empty() || !report.findings.empty());
  for (const std::string& quote : report.secondary_errors) CheckQuote(quote, line_count);
}

void CheckOutput(const doctor::Report& report) {
  const std::string text = cli::FormatReportText(report);
  REQUIRE(IsTerminalSafe(text) &&
          !absl::StrContains(text, "\xe2\x80\xae"));  // U+202E reverses text.
  const std::string json = cli::FormatReportJson(report);
  REQUIRE(IsTerminalSafe(json));
  // Parsing also proves it to be UTF-8.
  REQUIRE(nlohmann::json::parse(json).at("findings").size() == report.findings.size());
}

void CheckLog(std::string_view bytes) {
  const auto report =
      TryParse([&] { return doctor::DiagnoseLog(MemoryFile(bytes).descriptor(), "job.log"); });
  if (!report || !*report) return;
  CheckFindings(**report, std::ranges::count(bytes, '\n') + 1);
  CheckOutput(**report);
}

}  // namespace
}  // namespace millpond::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  millpond::fuzz::CheckLog({reinterpret_cast<const char*>(data), size});
  return 0;
}
