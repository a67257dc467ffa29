#include "bindings/cli/run_arguments.h"

#include "bench/emulator/shared_device.h"
#include "bindings/cli/commands.h"
#include "millpond/size.h"

namespace millpond::cli {

void RunArguments::AddTo(CLI::App& command) {
  command.add_option("COMMAND", launch_config_.command, "The program and its arguments, after --")
      ->required();
  command.positionals_at_end();
  CLI::Option* options =
      command.add_option("--options", launch_config_.options,
                         "Millpond's options, such as limit=8GiB,headroom=512MiB");
  CLI::Option* trace = command
                           .add_option("--trace", launch_config_.trace,
                                       "Record allocations, in one file per process and GPU")
                           ->type_name("FILE");
  CLI::Option* summary = command.add_flag("--summary", launch_config_.should_print_summary,
                                          "Print allocations by client when each process exits");
  CLI::Option* plain = command.add_flag(
      "--plain-allocations", launch_config_.should_keep_plain_allocations,
      "Forward cudaMalloc to the driver, for RDMA and IPC importers without Millpond");
  command
      .add_flag("--without-millpond", without_millpond_,
                "Use the program's own allocator, as a baseline")
      ->excludes(options, trace, summary, plain);

  CLI::Option* emulate =
      command
          .add_option("--emulate", capacity_,
                      "Run on an emulated device with this much free memory. "
                      "Values are not computed, and workspace sizes are modelled")
          ->type_name("SIZE")
          ->group("Emulator");
  for (CLI::Option* option : {
           command.add_option("--gpus", emulation_.devices, "Number of emulated devices")
               ->check(CLI::Range(1, emulator::SharedDevice::kMaxDeviceCount)),
           command
               .add_option("--lag", emulation_.lag,
                           "Work completes this many launches after it is enqueued")
               ->check(CLI::Range(0, 1'000'000'000)),
           command
               .add_option("--deadlock-timeout", deadlock_timeout_seconds_,
                           "Seconds after which a blocked wait is reported as a deadlock")
               ->check(CLI::Range(0.0, 1e6)),
           command.add_flag("--no-virtual-memory", no_virtual_memory_,
                            "Emulate a driver without virtual memory management"),
           command.add_flag("--blocking-calls", emulation_.mapping_blocks,
                            "Mapping calls synchronize with the device, as they may on a GPU"),
       }) {
    option->needs(emulate)->capture_default_str()->group("Emulator");
  }
}

LaunchConfig RunArguments::MakeLaunchConfig() const {
  LaunchConfig launch_config = launch_config_;
  launch_config.should_use_millpond = !without_millpond_;
  if (!capacity_) return launch_config;
  emulator::Config& config = launch_config.emulation.emplace(emulation_);
  config.capacity = ParseSize(*capacity_);
  config.deadlock_timeout = std::chrono::milliseconds(
      static_cast<std::int64_t>(ValidateTimeoutSeconds(deadlock_timeout_seconds_) * 1000));
  if (no_virtual_memory_) config.virtual_memory = emulator::VirtualMemory::kUnsupported;
  return launch_config;
}

}  // namespace millpond::cli
