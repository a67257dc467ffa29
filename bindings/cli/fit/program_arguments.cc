#include "bindings/cli/fit/program_arguments.h"

#include <algorithm>
#include <string_view>

#include "allocator/base/errors.h"
#include "bench/emulator/shared_device.h"
#include "millpond/size.h"

namespace millpond::cli {

void ProgramArguments::AddTo(CLI::App& command) {
  command.footer(
      "With -- COMMAND in place of TRACE, it runs COMMAND on an emulated device and reports its "
      "peak.\nIf COMMAND contains {batch}, it finds the largest value that completes on "
      "--capacity.");
  command.add_option("--capacity", capacity_, "Free device memory [1TiB]")
      ->type_name("SIZE")
      ->group(kGroup);
  const CLI::Range batch_range(1, 1'000'000'000);
  for (CLI::Option* option : {
           command.add_option("--gpus", fit_.emulation.devices, "Number of emulated devices")
               ->check(CLI::Range(1, emulator::SharedDevice::kMaxDeviceCount)),
           command.add_option("--min-batch", fit_.min_batch, "The first value for {batch}")
               ->check(batch_range),
           command.add_option("--max-batch", fit_.max_batch, "The last value for {batch}")
               ->check(batch_range),
       }) {
    option->capture_default_str()->group(kGroup);
  }
}

int ProgramArguments::ExtractCommand(int argc, char** argv) {
  if (argc < 2 || std::string_view(argv[1]) != "fit") return argc;
  char** separator = std::find(argv, argv + argc, std::string_view("--"));
  if (separator != argv + argc) fit_.command.assign(separator + 1, argv + argc);
  return static_cast<int>(separator - argv);
}

ProgramFit ProgramArguments::MakeProgramFit(const CLI::App& command,
                                            const bench::Setup& setup) const {
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() == 0) continue;
    const std::string name = option->get_name();
    if (name.ends_with("-batch") && !HasBatchPlaceholder(fit_.command)) {
      ThrowInvalidArgument(name + " needs {batch} in the command.");
    }
    if (option->get_group() != kGroup && name != "--options" && name != "--json" &&
        name != "--no-virtual-memory") {
      ThrowInvalidArgument(name + " cannot be used with -- COMMAND.");
    }
  }
  ProgramFit fit = fit_;
  fit.options = setup.allocator.options;
  fit.emulation.virtual_memory = setup.emulation.virtual_memory;
  if (capacity_) fit.capacity_bytes = ParseSize(*capacity_);
  return fit;
}

}  // namespace millpond::cli
