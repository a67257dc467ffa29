#include "bindings/cli/report/command.h"

#include <filesystem>

#include "absl/strings/str_format.h"
#include "bindings/cli/commands.h"
#include "bindings/cli/report/page.h"
#include "bindings/cli/report/page_file.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

// Returns Millpond's result in the format of `replay --json`, with every allocator's under
// "results".
Json DescribeRuns(const bench::Trace& trace, bench::Setup setup, const bench::ReportData& report) {
  if (report.runs.empty()) return {{"failure", trace.metadata.explanation}};
  Json result = DescribeRun(trace, setup, report.runs.front().run_result);
  for (const bench::AllocatorRun& run : report.runs) {
    setup.allocator.name = run.allocator;
    result["results"].push_back(DescribeRun(trace, setup, run.run_result));
  }
  result["unavailable"] = Json::array();
  for (const bench::UnavailableAllocator& unavailable : report.unavailable_allocators)
    result["unavailable"].push_back(unavailable.allocator);
  return result;
}

}  // namespace

const CLI::App& ReportCommand::AddTo(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("report", "Write an HTML report of a trace's memory usage");
  command.add_option("TRACE", trace_path_, kTraceHelp)->required();
  command.add_option("-o,--output", output_path_, "The HTML file to write")
      ->type_name("PAGE.html")
      ->required();
  command.add_option("--capacity", capacity_, "The emulated device's free memory [80GiB]")
      ->type_name("SIZE");
  command.add_option("--options", options_, "Millpond's options, such as limit=8GiB");
  command.add_option("--allocator", baselines_, "Compare Millpond with only these allocators")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(
          std::vector<std::string>(bench::kAllocatorNames.begin(), bench::kAllocatorNames.end())));
  command.add_option("--gpu", gpu_, kGpuHelp)->check(CLI::Range(0, 255));
  command.add_flag("--json", should_print_json_, "Print one JSON object instead of a table");
  return command;
}

ExitStatus ReportCommand::Run() const {
  bench::Setup setup{.allocator = {.options = options_}, .report_progress = ShowProgress};
  if (capacity_) setup.capacity = ParseSize(*capacity_);
  Options().With(options_);
  const bench::PageFile file(output_path_, trace_path_);
  const bench::Trace trace = OpenTrace(trace_path_, gpu_);
  const bench::ReportData report = bench::CollectReportData(trace, setup, baselines_);
  const std::string title =
      trace_path_ == "-" ? "stdin" : std::filesystem::path(trace_path_).filename();
  file.Write(bench::MakePage(title, trace, setup, report));

  Json result = DescribeRuns(trace, setup, report);
  if (should_print_json_) {
    result["page"] = output_path_;
    result.update(bench::SummarizeReport(trace, report));
    PrintResult(FormatJsonLine(result));
  } else {
    PrintResult(absl::StrFormat("%sWrote %s\n",
                                report.runs.empty() ? "" : FormatTable(result["results"][0]) + "\n",
                                output_path_));
  }
  if (report.runs.empty()) return kSuccess;
  return result["completed"] == true && result["violations"] == 0 ? kSuccess : kFailure;
}

}  // namespace millpond::cli
