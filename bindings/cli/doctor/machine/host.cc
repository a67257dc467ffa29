#include "bindings/cli/doctor/machine/host.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "allocator/platform/process.h"
#include "bindings/cli/doctor/log/numbers.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDockerDefaultShmBytes = 64 * kMiB;
constexpr std::size_t kMinAvailableHostBytes = 256 * kMiB;

bool PathExists(const char* path) { return access(path, F_OK) == 0; }

std::string GetFirstLine(const std::string& text) { return text.substr(0, text.find('\n')); }

std::vector<std::string> DescribePciDevices() {
  std::vector<std::string> descriptions;
  for (const fs::path& device : ListDirectory("/sys/bus/pci/devices")) {
    // NVIDIA's display controllers.
    if (!ReadFile(device / "vendor").starts_with("0x10de") ||
        !ReadFile(device / "class").starts_with("0x03"))
      continue;
    std::error_code link_error;
    const std::string module = fs::read_symlink(device / "driver", link_error).filename();
    descriptions.push_back(
        absl::StrCat("The NVIDIA GPU at ", device.filename().string(), " has ",
                     link_error ? "no kernel module" : "the kernel module " + module));
  }
  if (descriptions.empty()) descriptions.emplace_back("No NVIDIA GPU is on the PCI bus");
  return descriptions;
}

}  // namespace

std::string ReadFile(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string GetEnvironmentValue(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<fs::path> ListDirectory(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

std::string DescribeProcess(int pid) {
  const fs::path directory = absl::StrCat("/proc/", pid);
  const std::string name = GetFirstLine(ReadFile(directory / "comm"));
  if (name.empty()) return absl::StrCat("a process that is not visible in /proc (pid ", pid, ")");
  const bool is_notebook = absl::StrContains(ReadFile(directory / "cmdline"), "ipykernel");
  return absl::StrCat(name, " (pid ", pid, is_notebook ? ", a notebook)" : ")");
}

std::vector<std::string> DescribeDriverEnvironment() {
  if (PathExists("/dev/dxg"))
    return {"This is WSL, whose driver is installed in Windows and appears in /usr/lib/wsl/lib"};
  std::vector<std::string> lines = DescribePciDevices();
  const std::string module = GetFirstLine(ReadFile("/proc/driver/nvidia/version"));
  lines.push_back(module.empty() ? "NVIDIA's kernel module is not loaded" : module);
  if (!module.empty() && access("/dev/nvidiactl", R_OK | W_OK) != 0) {
    lines.emplace_back("/dev/nvidiactl is missing, or not accessible to this user");
  }
  if (PathExists("/.dockerenv") || PathExists("/run/.containerenv")) {
    lines.emplace_back(
        "This is a container, which has GPU access only if it is enabled (docker run --gpus all)");
  }
  return lines;
}

void CheckHost(Report& report) {
  if (const auto kibibytes = ParseNumberAfter(ReadFile("/proc/meminfo"), {"MemAvailable"})) {
    const auto available_bytes = static_cast<std::size_t>(*kibibytes) * kKiB;
    const std::string description =
        absl::StrCat(FormatSize(available_bytes), " of ",
                     FormatSize(internal::GetHostMemoryBytes()), " available");
    report.facts.push_back({"Host memory", description});
    if (available_bytes < kMinAvailableHostBytes)
      report.findings.push_back({Cause::kHostMemory, {description}});
  }
  std::error_code error;
  const fs::space_info shared = fs::space("/dev/shm", error);
  if (!error) {
    report.facts.push_back(
        {"/dev/shm", absl::StrCat(FormatSize(shared.available), " free",
                                  shared.available <= kDockerDefaultShmBytes
                                      ? ", which may be too small for data loader workers"
                                      : "")});
  }
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "MILLPOND_OPTIONS"}) {
    if (const char* value = std::getenv(name))
      report.facts.push_back({name, absl::StrCat("\"", value, "\"")});
  }
}

}  // namespace millpond::doctor
