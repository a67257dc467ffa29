#include "allocator/driver/api.h"

#include <array>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/causes.h"
#include "allocator/platform/process.h"
#include "allocator/platform/shared_library.h"
#include "millpond/error.h"

namespace millpond::internal {
namespace {

PFN_cuGetProcAddress_v12000 OpenDriver() {
  std::string error;
  const auto library = SharedLibrary::Open(std::array{std::string("libcuda.so.1")}, error);
  if (!library) {
    throw Error(
        ErrorCode::kNoDriver,
        absl::StrCat("Millpond cannot load the NVIDIA driver (", error, "). ",
                     GetCauseInfo(Cause::kNoDriver).advice, " ", FormatCauseTag(Cause::kNoDriver)));
  }
  const auto lookup =
      library->Find<std::remove_pointer_t<PFN_cuGetProcAddress_v12000>>("cuGetProcAddress_v2");
  if (lookup == nullptr) {
    throw Error(ErrorCode::kNoDriver,
                "The NVIDIA driver is too old: Millpond requires CUDA 12.0 or later. " +
                    FormatCauseTag(Cause::kOldDriver));
  }
  return lookup;
}

std::string FormatDriverError(const DriverApi& api, CUresult result) {
  const char* name = nullptr;
  if (api.GetErrorName(result, &name) != CUDA_SUCCESS) name = "unknown error";
  return absl::StrFormat("%s (%d)", name, result);
}

DriverApi LoadDriverApi() {
  DriverApi api;
  MILLPOND_DRIVER_CALLS(MILLPOND_LOAD_CALL)
  if (const CUresult result = api.Init(0); result != CUDA_SUCCESS) {
    throw Error(ErrorCode::kNoDriver,
                absl::StrCat("The NVIDIA driver cannot start: ", FormatDriverError(api, result),
                             ". ", GetCauseInfo(GetInitErrorCause(result)).advice));
  }
  WatchForForkAndExit();
  return api;
}

}  // namespace

void* FindCall(const char* name, int version) {
  static const PFN_cuGetProcAddress_v12000 lookup = OpenDriver();
  void* function = nullptr;
  CUdriverProcAddressQueryResult status{};
  const CUresult result =
      lookup(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
  // For a missing symbol, cuGetProcAddress can return CUDA_SUCCESS and a null pointer.
  if (result != CUDA_SUCCESS || function == nullptr) {
    throw Error(ErrorCode::kNoDriver,
                absl::StrFormat("libcuda.so.1 does not provide %s (status %d). It may be the "
                                "toolkit's stub, or a driver older than CUDA 12.0.",
                                name, result));
  }
  return function;
}

const DriverApi& Cuda() {
  static const DriverApi api = LoadDriverApi();
  return api;
}

int GetDriverVersion() {
  int version = 0;
  Check(Cuda().DriverGetVersion(&version), "cuDriverGetVersion");
  return version;
}

void ThrowDriverError(CUresult result, std::string_view call) {
  const std::string message = std::string(call) + " returned " + FormatDriverError(Cuda(), result);
  if (const std::optional<Cause> cause = GetStickyErrorCause(result)) {
    throw Error(ErrorCode::kDeviceFault,
                absl::StrCat(message,
                             ": earlier work on the GPU left a sticky error in the context, so the "
                             "process must restart. Memory is not the cause. ",
                             FormatAdvice(*cause)));
  }
  if (result == CUDA_ERROR_DEINITIALIZED) {
    throw Error(ErrorCode::kProcessState, message + ": the driver has shut down.");
  }
  throw Error(ErrorCode::kDriver, message + ".");
}

}  // namespace millpond::internal
