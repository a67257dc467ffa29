#include "allocator/driver/cublas_api.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/base/causes.h"
#include "allocator/driver/api.h"

namespace millpond::internal {
namespace {

// The library's major version equals CUDA's, and must not exceed the driver's.
SharedLibrary OpenCublasLibrary(const char* stem) {
  std::vector<std::string> names;
  for (int major = GetDriverVersion() / 1000; major >= 12; --major) {
    names.push_back(absl::StrCat(stem, ".so.", major));
  }
  std::string error;
  if (std::optional<SharedLibrary> library = SharedLibrary::Open(names, error)) return *library;
  throw Error(ErrorCode::kNoLibrary,
              absl::StrCat("Millpond cannot load cuBLAS (", error, "). Install it for CUDA ",
                           GetDriverVersion() / 1000, ", or add its directory to LD_LIBRARY_PATH. ",
                           FormatCauseTag(Cause::kMissingLibrary)));
}

}  // namespace

const SharedLibrary& GetCublasLibrary() {
  static const SharedLibrary& library = *new SharedLibrary(OpenCublasLibrary("libcublas"));
  return library;
}

const CublasApi& Cublas() {
  static const CublasApi loaded = [] {
    const SharedLibrary& library = GetCublasLibrary();
    CublasApi api;
    library.Require("cublasCreate_v2", api.create);
    library.Require("cublasDestroy_v2", api.destroy);
    library.Require("cublasSetStream_v2", api.set_stream);
    library.Require("cublasSetWorkspace_v2", api.set_workspace);
    library.Require("cublasSetPointerMode_v2", api.set_pointer_mode);
    library.Require("cublasSetMathMode", api.set_math_mode);
    return api;
  }();
  return loaded;
}

const CublasLtApi& CublasLt() {
  static const CublasLtApi loaded = [] {
    const SharedLibrary library = OpenCublasLibrary("libcublasLt");
    CublasLtApi api;
    library.Require("cublasLtCreate", api.create);
    library.Require("cublasLtDestroy", api.destroy);
    return api;
  }();
  return loaded;
}

}  // namespace millpond::internal
