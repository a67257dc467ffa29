// The phrases with which frameworks report failures, and the possible causes of each.
#pragma once

#include <string>
#include <vector>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

enum class PatternRole {
  kFailure,
  kRecoverableFailure,  // A failure that a job can catch, or avoid by using the CPU.
  kStickyError,         // A sticky error: any later CUDA call may fail.
  kSecondaryError,      // The result of another failure. Diagnosed only if there is no other.
  kTentativeFailure,    // A failure only if the log has no other and shows no later progress.
  kHint,                // Not a failure. Raises the weight of its causes if they are candidates.

  // Hints that are evaluated by dedicated code.
  kFramework,
  kProgress,
  kStartupMemory,
  kTensorFlowPool,
  kFreeAtFailure,
  kFraction,
  kGrowth,
  kCapability,
  kCuda10,
  kMillpondAdvice,
  kUsageLine,  // One line of a multi-line out-of-memory message.
  kDeviceTotal,
  kUsageSample,  // The allocated memory, as a job logs it periodically.
  kKvCacheSized,
  kModelLoading,
  kPinningCall,
  kRetry,
  kStartupSucceeded,
  kMemoryRecording,  // The input is for `millpond report`.
  kUnknownOutOfMemory,
  kOtherError,
};

struct Phrase {
  std::string text;            // Lowercase, like `required` and `excluded`.
  std::vector<Text> required;  // If not empty, one of these must be nearby on the same line.
  std::vector<Text> excluded;  // None of these may be nearby.
};

struct Framework;

struct LogPattern {
  PatternRole role;
  std::vector<Cause> causes;  // Most likely first, in the absence of other evidence.
  std::vector<Phrase> phrases;
  const Framework* framework = nullptr;
};

// PyTorch's cudaMallocAsync backend prints its limit on a line that has a blank label.
inline constexpr Text kAsyncBackendLimitLabel = "                        :";

const std::vector<LogPattern>& GetLogPatterns();

inline bool IsFailure(PatternRole role) { return role <= PatternRole::kTentativeFailure; }

}  // namespace millpond::doctor
