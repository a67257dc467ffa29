// The causes of GPU job failures, with advice. Used by the library's error messages and by
// `millpond doctor`.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "absl/strings/string_view.h"
#include "millpond/size.h"

namespace millpond::internal {

// A library call that fails with at least this much device memory free has probably not run out of
// memory.
inline constexpr std::size_t kLibrarySufficientFreeBytes = 2 * kGiB;

// Formats a version in the encoding of cuDriverGetVersion: 12080 becomes "12.8".
std::string FormatCudaVersion(int version);

enum class Cause {
  kJobTooLarge,
  kMemoryRetained,
  kOtherProcessesUseMemory,
  kPoolPreallocated,
  kFractionTooHigh,
  kLimitTooLow,
  kFragmentation,
  kRequestExceedsDevice,
  kLibraryOutOfMemory,
  kHeldByGraphs,
  kCapture,
  kHostMemory,
  kPinnedMemory,
  kSharedMemory,
  kWorkerDied,
  kKilled,
  kForked,
  kBadIndex,
  kBadLabel,
  kBadValue,
  kKernelAssertion,
  kBadShape,
  kBadArgument,
  kWrongDevice,
  kFaultyKernel,
  // Installation errors, from here to kWrongHeaders.
  kCudnnVersion,
  kMixedLibraries,
  kMissingLibrary,
  kNoDriver,
  kOldDriver,
  kBrokenDriver,
  kNoDevice,
  kBusyDevice,
  kOldDevice,
  kArchitectureMismatch,
  kWrongHeaders,
  kWatchdog,
  kHardware,
};

struct CauseInfo {
  Cause cause;
  absl::string_view id;  // Stable: it appears in error messages and in the doctor's JSON.
  bool is_gpu_memory = false;
  absl::string_view summary;
  absl::string_view advice;
  // A check that distinguishes this cause from others that produce the same errors.
  absl::string_view test;
};

std::span<const CauseInfo> GetAllCauses();
const CauseInfo& GetCauseInfo(Cause cause);

// Returns "[millpond:ID]". The doctor identifies the cause of a Millpond error by this tag.
std::string FormatCauseTag(Cause cause);
// Returns the summary, the advice and the tag.
std::string FormatAdvice(Cause cause);
// The same, with a more specific `observation` instead of the summary.
std::string FormatAdvice(absl::string_view observation, Cause cause);

// Returns nullopt unless `error` is a sticky CUresult, after which the process must restart.
std::optional<Cause> GetStickyErrorCause(int error);
// `error` is the CUresult of cuInit.
Cause GetInitErrorCause(int error);

}  // namespace millpond::internal
