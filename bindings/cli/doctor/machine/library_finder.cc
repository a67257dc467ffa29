#include "bindings/cli/doctor/machine/library_finder.h"

#include <unistd.h>

#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "bindings/cli/doctor/machine/host.h"

namespace millpond::doctor {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> SplitList(const std::string& text, Text separators) {
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipEmpty());
}

// Only the interpreter can resolve virtual environments and pyenv shims.
std::vector<std::string> ListPythonDirectories(Timeout timeout) {
  const ProbeResult result = RunInSubprocess(timeout, [](const ProbeWriter& /*writer*/) {
    execlp("python3", "python3", "-c", "import sys; print(*sys.path, sep='\\n')", nullptr);
  });
  return SplitList(result.output, "\n");
}

}  // namespace

Text GetOriginName(Origin origin) {
  static constexpr auto kNames =
      std::to_array<Text>({"MILLPOND_CUDNN", "LD_PRELOAD", "LD_LIBRARY_PATH", "system", "pip",
                           "conda", "toolkit, not on the search path"});
  return kNames.at(static_cast<std::size_t>(origin));
}

LibraryFinder::LibraryFinder(Timeout timeout) {
  for (const std::string& file : SplitList(GetEnvironmentValue("LD_PRELOAD"), ": ")) {
    if (absl::StrContains(file, '/')) files_.emplace_back(file, Origin::kPreloaded);
  }
  for (const std::string& directory : SplitList(GetEnvironmentValue("LD_LIBRARY_PATH"), ":;"))
    AddDirectory(directory, Origin::kLibraryPath);
  // Every format of ld.so.cache stores the paths as NUL-terminated strings.
  for (const std::string& entry : SplitList(ReadFile("/etc/ld.so.cache"), Text("\0", 1))) {
    if (entry.front() == '/') files_.emplace_back(entry, Origin::kSystem);
  }
  for (const fs::path packages : ListPythonDirectories(timeout)) {
    for (const fs::path& wheel : ListDirectory(packages / "nvidia"))
      AddDirectory(wheel / "lib", Origin::kPip);
    AddDirectory(packages / "torch/lib", Origin::kPip);
  }
  if (const fs::path conda = GetEnvironmentValue("CONDA_PREFIX"); !conda.empty())
    AddDirectory(conda / "lib", Origin::kConda);
  for (const fs::path toolkit :
       {GetEnvironmentValue("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (!toolkit.empty()) AddDirectory(toolkit / "lib64", Origin::kToolkit);
  }
}

void LibraryFinder::AddDirectory(const fs::path& directory, Origin origin) {
  for (fs::path& file : ListDirectory(directory)) files_.emplace_back(std::move(file), origin);
}

std::vector<LibraryFile> LibraryFinder::FindCopies(const std::string& stem) const {
  std::vector<LibraryFile> copies;
  std::set<fs::path> canonical_paths;
  std::error_code error;
  if (const fs::path override_path = GetEnvironmentValue("MILLPOND_CUDNN");
      stem == "libcudnn" && !override_path.empty()) {
    copies.push_back({override_path, Origin::kCudnnOverride, "libcudnn.so.9", 9});
    canonical_paths.insert(fs::weakly_canonical(override_path, error));
  }
  // Directory entries are sorted, so the soname precedes the longer name that it links to.
  for (const auto& [path, origin] : files_) {
    const std::string name = path.filename();
    Text version = name;
    int major = 0;
    if (!absl::ConsumePrefix(&version, stem + ".so.") ||
        !absl::SimpleAtoi(version.substr(0, version.find('.')), &major))
      continue;
    if (!canonical_paths.insert(fs::weakly_canonical(path, error)).second && !error) continue;
    copies.push_back({path, origin, absl::StrCat(stem, ".so.", major), major});
  }
  return copies;
}

}  // namespace millpond::doctor
