#include "bindings/cli/doctor/machine/library_probes.h"

#include <array>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "allocator/driver/context.h"
#include "allocator/platform/shared_library.h"
#include "bindings/cli/doctor/machine/driver.h"
#include "bindings/cli/doctor/machine/host.h"

namespace millpond::doctor {
namespace {

using internal::SharedLibrary;

// In the order of libraryPropertyType.
constexpr std::array kVersionComponents = {"major", "minor", "patch"};

SharedLibrary OpenLibrary(const std::filesystem::path& path, const ProbeWriter& writer) {
  writer.BeginCall("Loading " + path.string());
  std::string error_message;
  if (auto library = SharedLibrary::Open(std::array{path.string()}, error_message)) return *library;
  throw std::runtime_error(error_message);
}

// cuDNN loads its sublibraries lazily. They may depend on libraries that a framework preloads, so
// only a corrupt sublibrary counts as a failure.
void LoadCudnnSublibraries(const LibraryFile& copy, const ProbeWriter& writer) {
  for (const std::filesystem::path& sublibrary : ListDirectory(copy.path.parent_path())) {
    const std::string name = sublibrary.filename();
    if (!name.starts_with("libcudnn_") || !name.ends_with(absl::StrCat(".so.", copy.major)))
      continue;
    try {
      OpenLibrary(sublibrary, writer);
    } catch (const std::runtime_error& error) {
      const Text error_message = error.what();
      if (absl::StartsWith(error_message, sublibrary.string()) &&
          !absl::StrContains(error_message, "symbol") &&
          !absl::StrContains(error_message, "version"))
        throw;
    }
  }
}

void ProbeVersion(const LibraryKind& kind, const LibraryFile& copy, const ProbeWriter& writer) {
  const SharedLibrary library = OpenLibrary(copy.path, writer);
  writer.BeginCall("Reading the library version");
  if (&kind == &kRuntime) {
    int (*get_version)(int*) = nullptr;
    library.Require("cudaRuntimeGetVersion", get_version);
    if (int version = 0; get_version(&version) == 0) writer.WriteRecord("cuda", version);
    return;
  }
  void (*create)() = nullptr;
  library.Require(kind.create_handle, create);
  const std::string prefix = Text(kind.stem).substr(sizeof "lib" - 1).data();
  const auto get_property = library.Find<int(int, int*)>((prefix + "GetProperty").c_str());
  for (std::size_t component = 0; get_property != nullptr && component < kVersionComponents.size();
       ++component) {
    if (int value = 0; get_property(static_cast<int>(component), &value) == 0)
      writer.WriteRecord(kVersionComponents[component], value);
  }
  if (const auto get_cuda_version =
          library.Find<std::size_t()>((prefix + "GetCudartVersion").c_str())) {
    writer.WriteRecord("cuda", get_cuda_version());
  }
  if (&kind == &kCudnn) LoadCudnnSublibraries(copy, writer);
}

}  // namespace

std::string Library::Describe() const {
  return absl::StrCat(kind->name, " ", absl::StrJoin(version, "."),
                      kind != &kRuntime && has_cuda_minor_version
                          ? " for CUDA " + FormatCudaVersion(cuda_version)
                          : "",
                      ", ", copy.path.string(), " (", GetOriginName(copy.origin), ")");
}

Library InspectLibrary(const LibraryKind& kind, const LibraryFile& copy, Timeout timeout) {
  const ProbeResult result = RunInSubprocess(
      timeout, [&](const ProbeWriter& writer) { ProbeVersion(kind, copy, writer); });
  Library library{.kind = &kind, .copy = copy, .failure = result.failure};
  library.cuda_version = static_cast<int>(result.FindNumber("cuda").value_or(0));
  library.has_cuda_minor_version = library.cuda_version != 0;
  for (const char* component : kVersionComponents) {
    if (const auto value = result.FindNumber(component))
      library.version.push_back(static_cast<int>(*value));
  }
  if (&kind == &kRuntime && library.has_cuda_minor_version) {
    library.version = {library.cuda_version / 1000, library.cuda_version % 1000 / 10};
  }
  if (library.version.empty()) library.version = {copy.major};
  // The runtime and cuBLAS share CUDA's major version.
  if (!library.has_cuda_minor_version && &kind != &kCudnn) library.cuda_version = 1000 * copy.major;
  return library;
}

LibraryStatus ProbeHandleCreation(const Library& library, int ordinal, Timeout timeout) {
  const ProbeResult result = RunInSubprocess(timeout, [&](const ProbeWriter& writer) {
    int (*create)(void**) = nullptr;
    OpenLibrary(library.copy.path, writer).Require(library.kind->create_handle, create);
    writer.BeginCall("Creating a context");
    const internal::Context context(ordinal);
    const internal::ContextScope scope(context);
    writer.BeginCall(library.kind->create_handle);
    void* handle = nullptr;
    writer.WriteRecord("status", create(&handle));
  });
  const std::optional<std::int64_t> status = result.FindNumber("status");
  if (!status) return {LibraryStatus::kOther, result.failure};
  LibraryStatus handle_status = library.kind->read_status(static_cast<int>(*status));
  // cuDNN 8 and earlier use different status codes, any of which can mean out of memory.
  if (*status != 0 && library.kind == &kCudnn && library.version.front() < 9)
    handle_status.cause = LibraryStatus::kPossibleOutOfMemory;
  handle_status.status =
      absl::StrCat(library.kind->create_handle, " returned ", handle_status.status);
  return handle_status;
}

}  // namespace millpond::doctor
