#include "bindings/cli/doctor/output.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "allocator/base/text.h"

namespace millpond::cli {
namespace {

using doctor::Finding;
using doctor::Text;
using internal::SanitizeText;
using Json = nlohmann::ordered_json;

constexpr std::size_t kLineWidth = 100;
constexpr std::size_t kLabelWidth = 15;

Json SanitizeList(const std::vector<std::string>& texts) {
  Json list = Json::array();
  for (const std::string& text : texts) list.push_back(SanitizeText(text));
  return list;
}

std::string FormatFindingAdvice(const Finding& finding) {
  return absl::StrCat(internal::GetCauseInfo(finding.cause).advice,
                      finding.details.empty() ? "" : " ", finding.details);
}

// Wraps the text beside its label.
std::string FormatParagraph(Text label, Text text, std::size_t indent = kLabelWidth) {
  std::string output = absl::StrFormat("%-*s", indent, label);
  std::size_t column = indent;
  for (const Text word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    if (column > indent) {
      const bool fits = column + 1 + word.size() <= kLineWidth;
      output += fits ? " " : "\n" + std::string(indent, ' ');
      column = fits ? column + 1 : indent;
    }
    absl::StrAppend(&output, word);
    column += word.size();
  }
  return output + "\n";
}

// Quotes are not wrapped, so that they can be searched for.
std::string FormatQuotes(Text label, const std::vector<std::string>& quotes) {
  std::string output;
  for (const std::string& quote : quotes) {
    absl::StrAppendFormat(&output, "%-*s%s\n", kLabelWidth, output.empty() ? label : "",
                          SanitizeText(quote));
  }
  return output;
}

std::string FormatHeadline(const doctor::Report& report) {
  const std::vector<Finding>& findings = report.findings;
  if (!report.unrecognized_error.empty()) return "Memory ran out, but the cause is unknown.";
  if (findings.empty()) return "No findings.";
  if (!report.is_log_diagnosis) return "Findings:";
  const auto is_memory = [](const Finding& finding) {
    return internal::GetCauseInfo(finding.cause).is_gpu_memory;
  };
  const bool is_first_memory = is_memory(findings.front());
  const bool is_unanimous = std::ranges::all_of(
      findings, [&](const Finding& finding) { return is_memory(finding) == is_first_memory; });
  const bool is_settled = findings.front().is_settled;
  return absl::StrCat("GPU memory is ", is_unanimous || is_settled ? "" : "probably ",
                      is_first_memory ? "" : "not ", "the cause.",
                      is_settled ? ""
                                 : " The evidence fits several causes, listed most likely first. "
                                   "Run their tests to distinguish them.");
}

}  // namespace

std::string FormatReportJson(const doctor::Report& report) {
  Json output = {{"findings", Json::array()},
                 {"secondary_errors", SanitizeList(report.secondary_errors)},
                 {"notes", SanitizeList(report.notes)},
                 {"facts", Json::array()}};
  if (!report.unrecognized_error.empty())
    output["unrecognized_error"] = SanitizeText(report.unrecognized_error);
  for (const Finding& finding : report.findings) {
    const internal::CauseInfo& info = internal::GetCauseInfo(finding.cause);
    output["findings"].push_back({{"id", std::string(info.id)},
                                  {"cause", std::string(info.summary)},
                                  {"is_gpu_memory", info.is_gpu_memory},
                                  {"is_settled", finding.is_settled},
                                  {"evidence", SanitizeList(finding.evidence)},
                                  {"advice", FormatFindingAdvice(finding)},
                                  {"test", std::string(info.test)}});
  }
  for (const auto& [name, value] : report.facts) {
    output["facts"].push_back(
        {{"name", std::string(absl::StripAsciiWhitespace(name))}, {"value", SanitizeText(value)}});
  }
  return output.dump() + "\n";
}

std::string FormatReportText(const doctor::Report& report) {
  std::string output;
  std::size_t width = 0;
  for (const doctor::Fact& fact : report.facts) width = std::max(width, fact.name.size());
  for (const auto& [name, value] : report.facts)
    absl::StrAppendFormat(&output, "%-*s  %s\n", width, name, SanitizeText(value));
  absl::StrAppend(&output, output.empty() ? "" : "\n",
                  FormatParagraph("", FormatHeadline(report), 0));

  int number = 0;
  std::vector<std::string> printed_quotes;
  for (const Finding& finding : report.findings) {
    const internal::CauseInfo& info = internal::GetCauseInfo(finding.cause);
    std::vector<std::string> evidence = finding.evidence;
    if (!finding.is_settled) {
      std::erase_if(evidence, [&](const std::string& quote) {
        return std::ranges::count(printed_quotes, quote) > 0;
      });
    }
    printed_quotes.insert(printed_quotes.end(), evidence.begin(), evidence.end());
    absl::StrAppend(&output, "\n", ++number, ". ", info.summary, ".\n",
                    FormatParagraph("   GPU memory", info.is_gpu_memory ? "yes" : "no"),
                    FormatQuotes("   Evidence", evidence),
                    FormatParagraph("   Advice", FormatFindingAdvice(finding)),
                    finding.is_settled ? "" : FormatParagraph("   Test", info.test));
  }
  if (!report.secondary_errors.empty()) {
    absl::StrAppend(&output,
                    "\nSecondary errors, which may be consequences of the failure above:\n");
    for (const std::string& quote : report.secondary_errors)
      absl::StrAppend(&output, "   ", SanitizeText(quote), "\n");
  }
  for (const std::string& note : report.notes)
    absl::StrAppend(&output, "\n", SanitizeText(note), "\n");
  return output;
}

}  // namespace millpond::cli
