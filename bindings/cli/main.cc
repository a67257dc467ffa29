#include <CLI/CLI.hpp>
#include <iostream>

#include "bindings/cli/commands.h"
#include "bindings/cli/control/command.h"
#include "bindings/cli/conv_arguments.h"
#include "bindings/cli/doctor/command.h"
#include "bindings/cli/exit_status.h"
#include "bindings/cli/fit/program_arguments.h"
#include "bindings/cli/report/command.h"
#include "bindings/cli/run_arguments.h"
#include "millpond/millpond.h"

namespace millpond::cli {
namespace {

struct Arguments {
  std::string trace;
  std::string device = "emulated";
  std::optional<std::string> capacity;
  std::string prices = "h100";
  bench::Setup setup;
  bool should_use_raw_streams = false;
  bool no_virtual_memory = false;
  bool should_time = false;
  bool should_print_json = false;
  BenchPlan plan;
  ConvArguments conv;
};

CLI::Validator MakeAllocatorValidator() {
  return CLI::IsMember(
      std::vector<std::string>(bench::kAllocatorNames.begin(), bench::kAllocatorNames.end()));
}

void AddTraceOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("TRACE", arguments.trace, kTraceHelp)->required();
  command.add_option("--allocator", arguments.setup.allocator.name, "The allocator to run")
      ->check(MakeAllocatorValidator())
      ->capture_default_str();
}

void AddSharedOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("--options", arguments.setup.allocator.options,
                     "The allocator's options, such as limit=8GiB,headroom=512MiB");
  command.add_option("--device", arguments.device, "The emulator, or the first visible GPU")
      ->check(CLI::IsMember({"emulated", "cuda"}))
      ->capture_default_str();
  command.add_option("--gpu", arguments.plan.gpu, kGpuHelp)->check(CLI::Range(0, 255));
  command.add_flag("--raw-streams", arguments.should_use_raw_streams,
                   "Do not attach the streams to Millpond");
  command.add_flag("--json", arguments.should_print_json,
                   "Print one JSON object instead of a table");

  emulator::Config& emulation = arguments.setup.emulation;
  command.add_option("--lag", emulation.lag, "Work completes this many rows after it is enqueued")
      ->check(CLI::Range(0, 1'000'000'000))
      ->capture_default_str()
      ->group("Emulator");
  command.add_option("--seed", emulation.seed, "Work completes in a random order with this seed")
      ->group("Emulator");
  command.add_option("--prices", arguments.prices, "The GPU whose driver time is modelled")
      ->check(CLI::IsMember({"h100", "a100"}))
      ->capture_default_str()
      ->group("Emulator");
  command
      .add_flag("--no-virtual-memory", arguments.no_virtual_memory,
                "Emulate a driver without virtual memory management")
      ->group("Emulator");
}

void RejectOptionGroup(const CLI::App& command, const char* group, const char* reason) {
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group() == group && option->count() > 0)
      throw Error(ErrorCode::kInvalidArgument, option->get_name() + reason);
  }
}

bench::Setup MakeSetup(const CLI::App& command, const Arguments& arguments) {
  bench::Setup setup = arguments.setup;
  setup.is_emulated = arguments.device == "emulated";
  if (!setup.is_emulated)
    RejectOptionGroup(command, "Emulator",
                      " configures the emulator and cannot be used with --device cuda.");
  if (arguments.capacity) setup.capacity = ParseSize(*arguments.capacity);
  if (arguments.prices == "a100") setup.emulation.prices = emulator::PriceTable::kA100;
  if (arguments.no_virtual_memory)
    setup.emulation.virtual_memory = emulator::VirtualMemory::kUnsupported;
  setup.allocator.should_attach_streams = !arguments.should_use_raw_streams;
  setup.report_progress = ShowProgress;
  return setup;
}

BenchPlan MakePlan(const CLI::App& command, const Arguments& arguments) {
  BenchPlan plan = arguments.plan;
  if (plan.traces.empty() || std::erase(plan.traces, "conv") > 0) {
    arguments.conv.FillPlan(plan);
  } else {
    RejectOptionGroup(command, ConvArguments::kGroup, " is for conv workloads, not for traces.");
  }
  return plan;
}

Json Execute(const CLI::App& command, const Arguments& arguments) {
  const bench::Setup setup = MakeSetup(command, arguments);
  if (command.get_name() == "bench") return RunBenchCommand(MakePlan(command, arguments), setup);
  const bench::Trace trace = OpenTrace(arguments.trace, arguments.plan.gpu);
  return command.get_name() == "fit" ? RunFitCommand(trace, setup)
                                     : RunReplayCommand(trace, setup, arguments.should_time);
}

// In a comparison, a baseline allocator that runs out of memory or ignores streams does not fail
// the command.
bool IsSuccessful(const Json& result) {
  if (!result.contains("results")) return result["completed"] == true && result["violations"] == 0;
  return std::ranges::all_of(result["results"], [](const Json& entry) {
    return entry["allocator"] == "millpond"
               ? IsSuccessful(entry)
               : entry["violations"] == 0 || entry["ignores_streams"] == true;
  });
}

int Run(int argc, char** argv) {
  CLI::App app("Millpond, a GPU caching memory allocator.", "millpond");
  app.set_version_flag("--version", MILLPOND_VERSION);
  app.footer("Exit status: 0 success, 1 out of memory or a fault was found, 2 invalid input.");
  app.require_subcommand(0, 1);
  Arguments arguments;
  CLI::App* replay = app.add_subcommand("replay", "Run a trace through an allocator");
  CLI::App* fit =
      app.add_subcommand("fit", "Find the device memory that a trace or a program needs");
  CLI::App* bench = app.add_subcommand("bench", "Compare the available allocators");
  for (CLI::App* command : {replay, fit}) AddTraceOptions(*command, arguments);
  replay->add_flag("--time", arguments.should_time, "Also measure the time of a warm call");
  bench->add_option("WORK", arguments.plan.traces,
                    "Traces, or conv for the built-in workloads [conv]");
  bench->add_option("--allocator", arguments.plan.allocators, "Allocators to run [all available]")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(MakeAllocatorValidator());
  for (CLI::App* command : {replay, fit, bench}) AddSharedOptions(*command, arguments);
  for (CLI::App* command : {replay, bench}) {
    command->add_option("--capacity", arguments.capacity, "Free device memory [80GiB]")
        ->type_name("SIZE")
        ->group("Emulator");
  }
  arguments.conv.AddTo(*bench);
  ProgramArguments program;
  program.AddTo(*fit);
  argc = program.ExtractCommand(argc, argv);
  fit->get_option("TRACE")->required(!program.has_command());
  RunArguments run_arguments;
  CLI::App* run = app.add_subcommand("run", "Run a program with Millpond as its allocator");
  run_arguments.AddTo(*run);
  DoctorCommand doctor;
  const CLI::App& doctor_subcommand = doctor.AddTo(app);
  ReportCommand report;
  const CLI::App& report_subcommand = report.AddTo(app);
  ControlCommands control;
  control.AddTo(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kInvalidInput;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kInvalidInput;
  }

  if (run->parsed()) return ExecCommand(run_arguments.MakeLaunchConfig());
  // The remaining subcommands create their own pools, which must not write to the user's trace.
  unsetenv("MILLPOND_TRACE");
  if (control.RunIfParsed()) return kSuccess;
  if (program.has_command()) {
    const Json result = RunProgramFit(program.MakeProgramFit(*fit, MakeSetup(*fit, arguments)));
    PrintResult(arguments.should_print_json ? FormatJsonLine(result) : FormatProgramFit(result));
    return IsSuccessful(result) ? kSuccess : kFailure;
  }
  RejectOptionGroup(*fit, ProgramArguments::kGroup, " is for fit -- COMMAND, not for a trace.");
  if (doctor_subcommand.parsed()) return doctor.Run();
  if (report_subcommand.parsed()) return report.Run();
  const Json result = Execute(*app.get_subcommands().front(), arguments);
  PrintResult(arguments.should_print_json ? FormatJsonLine(result) : FormatTable(result));
  return IsSuccessful(result) ? kSuccess : kFailure;
}

int ReportError(const std::exception& error, ExitStatus status) {
  ShowProgress("");
  std::cerr << "millpond: " << error.what() << '\n';
  return status;
}

}  // namespace
}  // namespace millpond::cli

int main(int argc, char** argv) {
  using millpond::ErrorCode;
  namespace cli = millpond::cli;
  try {
    return cli::Run(argc, argv);
  } catch (const millpond::Error& error) {
    const bool is_input_error = error.code() == ErrorCode::kInvalidArgument ||
                                error.code() == ErrorCode::kNoDriver ||
                                error.code() == ErrorCode::kNoLibrary;
    return cli::ReportError(error, is_input_error ? cli::kInvalidInput : cli::kFailure);
  } catch (const std::bad_alloc&) {
    return cli::ReportError(
        std::runtime_error("Out of host memory (not GPU memory). Use a smaller input."),
        cli::kInvalidInput);
  } catch (const std::exception& error) {
    return cli::ReportError(error, cli::kFailure);
  }
}
