#include "bindings/cli/launch.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>

#include "allocator/base/errors.h"
#include "bench/emulator/load.h"
#include "bench/emulator/shared_device.h"
#include "bindings/preload/frameworks.h"
#include "millpond/options.h"

namespace millpond::cli {
namespace {

namespace fs = std::filesystem;

std::string GetEnvironmentVariable(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

void SetEnvironmentVariable(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 1);
}

void PrependToPathVariable(const char* variable, const std::string& entry) {
  if (entry.find(':') != std::string::npos)
    ThrowInvalidArgument(entry + " contains a colon, so it cannot be added to " + variable + ".");
  const std::string old_value = GetEnvironmentVariable(variable);
  SetEnvironmentVariable(variable, old_value.empty() ? entry : entry + ":" + old_value);
}

void EnableTracing(const fs::path& path) {
  const fs::path absolute_path = fs::absolute(path);
  if (fs::exists(absolute_path))
    ThrowInvalidArgument(path.string() + " exists, and --trace does not overwrite files.");
  if (access(absolute_path.parent_path().c_str(), W_OK) != 0) {
    ThrowInvalidArgument("Cannot write " + path.string() + ": " + std::strerror(errno) + ".");
  }
  SetEnvironmentVariable("MILLPOND_TRACE", absolute_path);
}

// An LD_PRELOAD entry cannot contain a space. The full path is preferred otherwise, because a
// program's RPATH takes precedence for a bare file name.
void PreloadLibrary(const fs::path& library) {
  const bool has_space = library.string().find(' ') != std::string::npos;
  if (has_space) PrependToPathVariable("LD_LIBRARY_PATH", library.parent_path());
  PrependToPathVariable("LD_PRELOAD", has_space ? library.filename() : library);
}

// Wheels locate their CUDA libraries through RPATH, which only LD_PRELOAD overrides.
void EnableEmulator(const LaunchConfig& launch_config) {
  const fs::path directory = emulator::GetPluginDirectory() / "emulator";
  SetEnvironmentVariable(emulator::SharedDevice::kEnvironmentVariable,
                         launch_config.emulated_device_path
                             ? *launch_config.emulated_device_path
                             : emulator::SharedDevice::Create(*launch_config.emulation));
  PrependToPathVariable("LD_LIBRARY_PATH", directory);
  for (const char* name : emulator::kEmulatedLibraries) PreloadLibrary(directory / name);
  PreloadLibrary(directory / "libmillpond_exit_status.so");
  SetEnvironmentVariable("TRITON_LIBCUDA_PATH", directory);
}

void EnableInterposer(const LaunchConfig& launch_config) {
  const fs::path directory = emulator::GetPluginDirectory();
  PreloadLibrary(directory / "libmillpond_preload.so");
  // By default, AddressSanitizer aborts if another library is preloaded before it.
  PrependToPathVariable("ASAN_OPTIONS", "verify_asan_link_order=0");
  PrependToPathVariable("PYTHONPATH", emulator::GetPythonPackageDirectory() / "_startup");
  for (const preload::Framework& framework : preload::kFrameworks) {
    if (framework.variable != nullptr)
      setenv(framework.variable, framework.unpooled_value, /*replace=*/0);
  }
  for (const auto& [variable, value] : preload::kDefaultSettings)
    setenv(variable, value, /*replace=*/0);
  if (launch_config.should_print_summary) SetEnvironmentVariable(preload::kSummaryVariable, "1");
  if (launch_config.should_keep_plain_allocations)
    SetEnvironmentVariable(preload::kPlainAllocationsVariable, "1");
}

}  // namespace

int ExecCommand(const LaunchConfig& launch_config) {
  Options::FromEnvironment().With(launch_config.options);
  if (!launch_config.options.empty())
    SetEnvironmentVariable("MILLPOND_OPTIONS", GetEnvironmentVariable("MILLPOND_OPTIONS") + "," +
                                                   launch_config.options);
  if (launch_config.trace) EnableTracing(*launch_config.trace);
  if (launch_config.emulation) EnableEmulator(launch_config);
  if (launch_config.should_use_millpond) EnableInterposer(launch_config);

  std::vector<char*> argv;
  argv.reserve(launch_config.command.size() + 1);
  for (const std::string& argument : launch_config.command)
    argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  const int error = errno;
  std::cerr << "millpond: cannot run " << argv[0] << ": " << std::strerror(error) << ".\n";
  return error == ENOENT ? 127 : 126;
}

}  // namespace millpond::cli
