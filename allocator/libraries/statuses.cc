// Classifies each library's status codes. The numbers are those of its header.
#include <initializer_list>

#include "absl/strings/str_cat.h"
#include "allocator/driver/cudnn_abi.h"
#include "millpond/guard.h"

namespace millpond {
namespace {

using enum LibraryStatus::Cause;

struct StatusEntry {
  int status;
  const char* name;
  LibraryStatus::Cause cause;
};

LibraryStatus LookUpStatus(int status, const char* prefix, std::initializer_list<StatusEntry> table,
                           LibraryStatus::Cause default_cause = kOther) {
  for (const StatusEntry& entry : table) {
    if (entry.status == status) return {entry.cause, absl::StrCat(prefix, entry.name)};
  }
  return {status == 0 ? kSuccess : default_cause, absl::StrCat("status ", status)};
}

}  // namespace

LibraryStatus CudaStatus(int status) {
  return LookUpStatus(status, "CUDA_ERROR_",
                      {{1, "INVALID_VALUE", kBadParameter},
                       {2, "OUT_OF_MEMORY", kOutOfMemory},
                       {34, "STUB_LIBRARY", kVersion},
                       {35, "INSUFFICIENT_DRIVER", kVersion},
                       {222, "UNSUPPORTED_PTX_VERSION", kVersion},
                       {400, "INVALID_HANDLE", kBadParameter},
                       {803, "SYSTEM_DRIVER_MISMATCH", kVersion},
                       {804, "COMPAT_NOT_SUPPORTED_ON_DEVICE", kVersion}});
}

LibraryStatus CublasStatus(int status) {
  return LookUpStatus(status, "CUBLAS_STATUS_",
                      {{1, "NOT_INITIALIZED", kPossibleOutOfMemory},
                       {3, "ALLOC_FAILED", kOutOfMemory},
                       {7, "INVALID_VALUE", kBadParameter},
                       {8, "ARCH_MISMATCH", kVersion},
                       {13, "EXECUTION_FAILED", kPossibleOutOfMemory},
                       {14, "INTERNAL_ERROR", kPossibleOutOfMemory},
                       {15, "NOT_SUPPORTED", kBadParameter}});
}

// The thousands digit is the category. In cuDNN 9, CUDNN_STATUS_ALLOC_FAILED means host memory.
LibraryStatus CudnnStatus(int status) {
  const int category = status / 1000 * 1000;
#define MILLPOND_STATUS_ENTRY(name, cause) \
  { cudnn::name, #name, cause }
  return LookUpStatus(
      status, "CUDNN_",
      {MILLPOND_STATUS_ENTRY(STATUS_NOT_INITIALIZED, kPossibleOutOfMemory),
       MILLPOND_STATUS_ENTRY(STATUS_SUBLIBRARY_VERSION_MISMATCH, kVersion),
       MILLPOND_STATUS_ENTRY(STATUS_SUBLIBRARY_LOADING_FAILED, kVersion),
       MILLPOND_STATUS_ENTRY(STATUS_BAD_PARAM, kBadParameter),
       MILLPOND_STATUS_ENTRY(STATUS_NOT_SUPPORTED, kBadParameter),
       MILLPOND_STATUS_ENTRY(STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER, kVersion),
       MILLPOND_STATUS_ENTRY(STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART, kVersion),
       MILLPOND_STATUS_ENTRY(STATUS_INTERNAL_ERROR, kPossibleOutOfMemory),
       MILLPOND_STATUS_ENTRY(STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED, kOther),
       MILLPOND_STATUS_ENTRY(STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED, kOutOfMemory),
       MILLPOND_STATUS_ENTRY(STATUS_EXECUTION_FAILED, kPossibleOutOfMemory)},
      category == cudnn::STATUS_BAD_PARAM || category == cudnn::STATUS_NOT_SUPPORTED ? kBadParameter
      : category == cudnn::STATUS_EXECUTION_FAILED ? kPossibleOutOfMemory
                                                   : kOther);
#undef MILLPOND_STATUS_ENTRY
}

LibraryStatus CufftStatus(int status) {
  return LookUpStatus(status, "CUFFT_",
                      {{1, "INVALID_PLAN", kBadParameter},
                       {2, "ALLOC_FAILED", kOutOfMemory},
                       {3, "INVALID_TYPE", kBadParameter},
                       {4, "INVALID_VALUE", kBadParameter},
                       {5, "INTERNAL_ERROR", kPossibleOutOfMemory},
                       {6, "EXEC_FAILED", kPossibleOutOfMemory},
                       {7, "SETUP_FAILED", kPossibleOutOfMemory},
                       {8, "INVALID_SIZE", kBadParameter},
                       {17, "MISSING_DEPENDENCY", kVersion}});
}

LibraryStatus NcclStatus(int status) {
  return LookUpStatus(status, "nccl",
                      {{1, "UnhandledCudaError", kPossibleOutOfMemory},
                       {2, "SystemError", kOther},
                       {3, "InternalError", kOther},
                       {4, "InvalidArgument", kBadParameter},
                       {5, "InvalidUsage", kBadParameter},
                       {6, "RemoteError", kOther},
                       {7, "InProgress", kSuccess}});
}

}  // namespace millpond
