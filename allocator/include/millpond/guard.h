#pragma once

#include <string>

#include "millpond/export.h"

namespace millpond {

/// The classification of a library's status code.
struct LibraryStatus {
  enum Cause {
    kSuccess,
    kOutOfMemory,
    kPossibleOutOfMemory,  ///< An ambiguous status that a lack of GPU memory can also cause.
    kBadParameter,
    kVersion,
    kOther,
  };
  Cause cause = kOther;
  std::string status;  ///< The name of the status code, for error messages.
};

/// Classifies the status codes of one library, in which 0 means success. Define one to guard any
/// other library.
using StatusReader = LibraryStatus (*)(int status);

MILLPOND_EXPORT LibraryStatus CudaStatus(int status);  ///< For cudaError_t and CUresult.
MILLPOND_EXPORT LibraryStatus CublasStatus(int status);
MILLPOND_EXPORT LibraryStatus CudnnStatus(int status);
MILLPOND_EXPORT LibraryStatus CufftStatus(int status);
MILLPOND_EXPORT LibraryStatus NcclStatus(int status);

/// Describes a call to Libraries::Guard. `name` appears in error messages.
struct GuardedCall {
  const char* name = "A library call";
  StatusReader read_status = CudaStatus;
  /// Set it to false if a failed call cannot be retried safely: it accumulates into its output,
  /// operates in place, or is one rank's part of a collective.
  bool may_repeat = true;
};

}  // namespace millpond
