#include "bench/allocators/baseline_module.h"

#include <dlfcn.h>

#include <cstdio>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "bench/emulator/load.h"

namespace millpond::bench {
namespace {

#ifdef MILLPOND_IS_WHEEL
constexpr const char* kMissingModuleReason = "the Python package does not include it";
#else
constexpr const char* kMissingModuleReason = "./dev peers builds it";
#endif

constexpr const char* kCudaRuntimeName = "libcudart.so.13";

struct TorchModuleBuild {
  bool succeeded = false;
  std::string last_line;  // The module's path, or the cause of the failure.
};

TorchModuleBuild BuildTorchModule() {
  const std::string script =
      emulator::GetPythonPackageDirectory() / "_scripts/build_torch_baseline.py";
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const bool is_emulated = driver != nullptr && dlsym(driver, "MillpondEmulator") != nullptr;
  const std::string command = absl::StrCat(
      R"(python=${MILLPOND_PYTHON:-python3}; command -v "$python" >/dev/null && "$python" ')",
      absl::StrReplaceAll(script, {{"'", R"('\'')"}}), is_emulated ? "' --emulated" : "'");
  // The script's progress message goes to this process's stderr.
  // NOLINTNEXTLINE(bugprone-command-processor): the path and the variable are quoted.
  std::FILE* const pipe = popen(command.c_str(), "re");
  std::string output;
  for (int character = 0; pipe != nullptr && (character = std::fgetc(pipe)) != EOF;)
    output += static_cast<char>(character);
  const bool succeeded = pipe != nullptr && pclose(pipe) == 0;
  absl::StripTrailingAsciiWhitespace(&output);
  if (output.empty()) return {false, "set MILLPOND_PYTHON to a Python that can import PyTorch"};
  return {succeeded, output.substr(output.rfind('\n') + 1)};
}

// Prefers the emulator's runtime, which is loaded already, then the machine's, then pip's.
bool LoadCudaRuntimeGlobally() {
  const std::filesystem::path pip_directory =
      emulator::GetPythonPackageDirectory().parent_path() / "nvidia/cu13/lib";
  return dlopen(kCudaRuntimeName, RTLD_NOW | RTLD_GLOBAL) != nullptr ||
         dlopen((pip_directory / kCudaRuntimeName).c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr;
}

}  // namespace

void* LoadBaselineModule(std::string_view allocator_name, std::string_view library) {
  std::filesystem::path path = emulator::GetPluginDirectory() / "lib";
  path.concat(library).concat("_baseline.so");
  if (!std::filesystem::exists(path)) {
    if (library != "torch") throw AllocatorUnavailable(allocator_name, kMissingModuleReason);
    static const TorchModuleBuild build = BuildTorchModule();
    if (!build.succeeded) throw AllocatorUnavailable(allocator_name, build.last_line);
    path = build.last_line;
  }
  if (library == "cub" && !LoadCudaRuntimeGlobally()) {
    throw AllocatorUnavailable(allocator_name, absl::StrCat("it needs ", kCudaRuntimeName));
  }
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw AllocatorUnavailable(allocator_name, dlerror());
  return handle;
}

}  // namespace millpond::bench
