#include "bindings/cli/doctor/machine/libraries.h"

#include <algorithm>
#include <map>

#include "allocator/base/causes.h"
#include "bindings/cli/doctor/machine/library_probes.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

using Libraries = std::vector<Library>;

bool IsPythonPackage(const Library& library) {
  return library.copy.origin == Origin::kPip || library.copy.origin == Origin::kConda;
}

bool HaveSameSoname(const Library& one, const Library& other) {
  return one.copy.soname == other.copy.soname;
}

// Python packages search their own directories before the system's, so one copy is selected for
// them and one for other programs. A preloaded copy takes precedence over both.
Libraries ListLoadable(const Libraries& installed) {
  Libraries loadable;
  for (const Library& library : installed) {
    const bool is_shadowed = std::ranges::any_of(loadable, [&](const Library& selected) {
      return HaveSameSoname(selected, library) &&
             (IsPythonPackage(selected) == IsPythonPackage(library) ||
              selected.copy.origin <= Origin::kPreloaded);
    });
    if (!is_shadowed && library.copy.origin != Origin::kToolkit) loadable.push_back(library);
  }
  return loadable;
}

// From NVIDIA's support matrices.
int GetMinCapability(const Library& library) {
  if (library.kind == &kCudnn && library.version >= std::vector{9, 11}) return 75;
  const int major = library.cuda_version / 1000;
  return major >= 13 ? 75 : major == 12 ? 50 : major == 11 ? 35 : 0;
}

int GetMinCudaVersion(int capability) {
  return capability >= 100 ? 12'080 : capability >= 90 ? 11'080 : capability >= 80 ? 11'000 : 0;
}

std::optional<Finding> FindIncompatibility(const Library& library, const Driver& driver) {
  // An older driver is compatible within a major version.
  if (driver.cuda_version != 0 && library.cuda_version / 1000 > driver.cuda_version / 1000) {
    return Finding{Cause::kOldDriver,
                   {library.Describe(),
                    "The driver supports CUDA up to " + FormatCudaVersion(driver.cuda_version)}};
  }
  for (const Gpu& gpu : driver.gpus) {
    if (gpu.capability == 0 || library.cuda_version == 0) continue;
    const std::string gpu_description = absl::StrCat(
        "GPU ", gpu.ordinal, " has compute capability ", FormatCapability(gpu.capability));
    if (const int min_capability = GetMinCapability(library); gpu.capability < min_capability) {
      return Finding{Cause::kOldDevice,
                     {gpu_description, absl::StrCat(library.Describe(), " needs ",
                                                    FormatCapability(min_capability))}};
    }
    const int max_cuda_version = library.cuda_version + (library.has_cuda_minor_version ? 0 : 999);
    if (const int min_cuda_version = GetMinCudaVersion(gpu.capability);
        max_cuda_version < min_cuda_version) {
      return Finding{Cause::kArchitectureMismatch,
                     {absl::StrCat(gpu_description, ", which requires CUDA ",
                                   FormatCudaVersion(min_cuda_version)),
                      library.Describe()}};
    }
  }
  return std::nullopt;
}

void CheckHandle(const Library& library, const Driver& driver, Timeout timeout, Report& report) {
  const auto gpu = std::ranges::find_if(driver.gpus, &Gpu::is_usable);
  if (library.kind->create_handle == nullptr || gpu == driver.gpus.end()) return;
  const LibraryStatus handle_status = ProbeHandleCreation(library, gpu->ordinal, timeout);
  const bool is_created = handle_status.cause == LibraryStatus::kSuccess;
  report.facts.push_back(
      {"  Test handle", absl::StrCat(is_created ? "created" : "failed", " on GPU ", gpu->ordinal,
                                     " with ", library.copy.path.string())});
  if (is_created) return;
  const std::vector<std::string> evidence = {
      handle_status.status, library.Describe(),
      absl::StrCat("GPU ", gpu->ordinal, " has ", FormatSize(gpu->free_bytes), " free")};
  const bool may_be_out_of_memory = handle_status.cause == LibraryStatus::kOutOfMemory ||
                                    handle_status.cause == LibraryStatus::kPossibleOutOfMemory;
  if (may_be_out_of_memory && gpu->free_bytes < internal::kLibrarySufficientFreeBytes) {
    report.findings.push_back({Cause::kLibraryOutOfMemory, evidence});
  } else if (handle_status.cause == LibraryStatus::kVersion) {
    report.findings.push_back({Cause::kMixedLibraries, evidence});
  } else {
    for (const Cause cause :
         {Cause::kMissingLibrary, Cause::kMixedLibraries, Cause::kBrokenDriver}) {
      report.findings.push_back({cause, evidence, false});
    }
  }
}

// Several major versions may be installed, so an incompatible copy is a finding only if `group` has
// no compatible one.
void CheckSearchGroup(const Libraries& group, const Driver& driver, Timeout timeout,
                      Report& report) {
  const Library* newest = nullptr;
  std::optional<Finding> incompatibility;
  for (const Library& library : group) {
    if (!library.failure.empty()) {
      report.findings.push_back({Cause::kMissingLibrary, {library.Describe(), library.failure}});
    } else if (std::optional<Finding> found = FindIncompatibility(library, driver)) {
      incompatibility = std::move(found);
    } else if (newest == nullptr || library.version > newest->version) {
      newest = &library;
    }
  }
  if (newest != nullptr) {
    CheckHandle(*newest, driver, timeout, report);
  } else if (incompatibility) {
    report.findings.push_back(*incompatibility);
  }
}

// LD_LIBRARY_PATH takes precedence over a wheel's RUNPATH.
void CheckDuplicates(const Libraries& installed, const Libraries& loadable, Report& report) {
  for (const Library& selected : loadable) {
    if (selected.copy.origin != Origin::kLibraryPath) continue;
    Finding finding{Cause::kMixedLibraries, {selected.Describe()}};
    for (const Library& other : installed) {
      if (HaveSameSoname(selected, other) && other.version != selected.version &&
          other.failure.empty() && selected.failure.empty() &&
          (IsPythonPackage(other) || other.copy.origin == Origin::kLibraryPath)) {
        finding.evidence.push_back("can be loaded in place of " + other.Describe());
      }
    }
    if (finding.evidence.size() > 1) report.findings.push_back(std::move(finding));
  }
}

void CheckCudnnAgainstCublas(const Libraries& cudnn_copies, const Libraries& cublas_copies,
                             Report& report) {
  Finding finding{Cause::kMixedLibraries};
  for (const Library& cudnn : cudnn_copies) {
    for (const Library& cublas : cublas_copies) {
      if (cudnn.cuda_version == 0 || cudnn.cuda_version / 1000 == cublas.cuda_version / 1000)
        return;
      finding.evidence = {"cuDNN and cuBLAS are for different major versions of CUDA",
                          cudnn.Describe(), cublas.Describe()};
    }
  }
  if (!finding.evidence.empty()) report.findings.push_back(std::move(finding));
}

// Returns the copies that a program would load.
Libraries CheckLibraryKind(const LibraryKind& kind, const LibraryFinder& finder,
                           const Driver& driver, Timeout timeout, Report& report) {
  Libraries installed;
  for (const LibraryFile& copy : finder.FindCopies(kind.stem))
    installed.push_back(InspectLibrary(kind, copy, timeout));
  Libraries loadable = ListLoadable(installed);
  for (const Library& library : installed) {
    const bool is_used = std::ranges::any_of(
        loadable, [&](const Library& other) { return other.copy.path == library.copy.path; });
    report.facts.push_back(
        {kind.name, absl::StrCat(library.Describe().substr(Text(kind.name).size() + 1),
                                 !is_used                  ? ", not used"
                                 : library.failure.empty() ? ""
                                                           : ", does not load")});
  }
  if (installed.empty()) report.facts.push_back({kind.name, "none"});
  // Most programs have the runtime linked in.
  if (loadable.empty() && &kind != &kRuntime) {
    report.findings.push_back(
        {Cause::kMissingLibrary,
         {absl::StrCat("No ", kind.stem,
                       " is on the loader's path, or among pip's or conda's packages")}});
  }
  std::map<bool, Libraries> groups;
  for (const Library& library : loadable) groups[IsPythonPackage(library)].push_back(library);
  for (const auto& [is_python_package, group] : groups)
    CheckSearchGroup(group, driver, timeout, report);
  CheckDuplicates(installed, loadable, report);
  return loadable;
}

// One wrong directory produces the same finding for each library.
void MergeDuplicateFindings(std::vector<Finding>& findings) {
  std::vector<Finding> merged;
  for (Finding& finding : findings) {
    const auto duplicate = std::ranges::find_if(merged, [&](const Finding& other) {
      return other.cause == finding.cause && other.is_settled == finding.is_settled;
    });
    if (duplicate == merged.end()) {
      merged.push_back(std::move(finding));
    } else {
      duplicate->evidence.insert(duplicate->evidence.end(), finding.evidence.begin(),
                                 finding.evidence.end());
    }
  }
  findings = std::move(merged);
}

}  // namespace

void CheckLibraries(const Driver& driver, Timeout timeout, Report& report) {
  const LibraryFinder finder(timeout);
  CheckLibraryKind(kRuntime, finder, driver, timeout, report);
  const Libraries cublas_copies = CheckLibraryKind(kCublas, finder, driver, timeout, report);
  const Libraries cudnn_copies = CheckLibraryKind(kCudnn, finder, driver, timeout, report);
  CheckCudnnAgainstCublas(cudnn_copies, cublas_copies, report);
  MergeDuplicateFindings(report.findings);
}

}  // namespace millpond::doctor
