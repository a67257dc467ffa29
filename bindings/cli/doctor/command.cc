#include "bindings/cli/doctor/command.h"

#include <unistd.h>

#include "bindings/cli/commands.h"
#include "bindings/cli/doctor/input.h"
#include "bindings/cli/doctor/machine/driver.h"
#include "bindings/cli/doctor/machine/host.h"
#include "bindings/cli/doctor/machine/libraries.h"
#include "bindings/cli/doctor/output.h"

namespace millpond::cli {
namespace {

doctor::Report CheckMachine(doctor::Timeout timeout) {
  doctor::Report report;
  ShowProgress("checking the driver");
  const doctor::Driver driver = doctor::CheckDriver(timeout, report);
  ShowProgress("checking the libraries");
  doctor::CheckLibraries(driver, timeout, report);
  doctor::CheckHost(report);
  ShowProgress("");
  return report;
}

}  // namespace

const CLI::App& DoctorCommand::AddTo(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("doctor", "Diagnose a failure from its log, or check this machine");
  CLI::Option* log_option =
      command.add_option("LOG", log_path_, "A job's output or a notebook, or - for standard input");
  command
      .add_flag("--machine", should_check_machine_, "Check this machine and ignore standard input")
      ->excludes(log_option);
  command
      .add_option("--timeout", timeout_seconds_,
                  "Time after which a driver or library call is reported as hung")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.1, 3600.0))
      ->capture_default_str();
  command.add_flag("--json", should_print_json_, "Print one JSON object instead of text");
  command.footer(
      "Without LOG it reads standard input, as in `python train.py 2>&1 | millpond doctor`,\n"
      "and otherwise checks this machine.\n"
      "Exit status: 0 no findings, 1 findings or an unrecognized out-of-memory error, 2 bad "
      "input.");
  return command;
}

ExitStatus DoctorCommand::Run() const {
  std::optional<doctor::Report> report;
  if (!should_check_machine_) report = DiagnoseInput(log_path_);
  if (!report) report = CheckMachine(doctor::Timeout(ValidateTimeoutSeconds(timeout_seconds_)));
  PrintResult(should_print_json_ ? FormatReportJson(*report) : FormatReportText(*report));
  return report->findings.empty() && report->unrecognized_error.empty() ? kSuccess : kFailure;
}

}  // namespace millpond::cli
