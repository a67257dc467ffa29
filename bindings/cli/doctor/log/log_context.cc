#include "bindings/cli/doctor/log/log_context.h"

#include "allocator/base/causes.h"
#include "bindings/cli/doctor/log/frameworks.h"
#include "bindings/cli/doctor/log/numbers.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

using enum Cause;

// Factors by which evidence multiplies a cause's weight.
constexpr double kStrongEvidence = 30;
constexpr double kWeakEvidence = 5;
constexpr double kCounterEvidence = 1 / kWeakEvidence;

void WeighFramework(const LogScanner& log, CandidateCauses& candidates) {
  const Framework* framework = DetectFramework(log);
  if (framework == nullptr) return;
  if (framework->raises_memory_error && candidates.HasCause(kHostMemory))
    candidates.ScaleWeight(kJobTooLarge, kWeakEvidence);
  const bool can_preallocate =
      framework->preallocates && log.FindMatch(PatternRole::kGrowth) == nullptr;
  if (!can_preallocate && candidates.HasCause(kPoolPreallocated)) {
    candidates.ScaleWeight(kPoolPreallocated, kExcluded);
    candidates.ScaleWeight(kFractionTooHigh, kExcluded);
  }
  // Only PyTorch's kernels assert on an index, and its first cuBLAS call is often the next call.
  const bool has_index_assertions = framework->UsesPyTorch();
  if (has_index_assertions && !candidates.HasCause(kPoolPreallocated)) return;
  for (const Cause cause : {kBadIndex, kBadLabel})
    candidates.ScaleWeight(cause, has_index_assertions ? 2.5 : kCounterEvidence);
  if (has_index_assertions && candidates.HasCause(kBadIndex))
    candidates.ScaleWeight(kLibraryOutOfMemory, 1.8);
}

void WeighProgress(const LogScanner& log, const PatternMatch& failure,
                   CandidateCauses& candidates) {
  if (failure.steps_before < kMinRunningStepCount) return;
  // An installation error would have failed at the first step.
  for (const Cause cause : {kPoolPreallocated, kCudnnVersion, kMixedLibraries, kMissingLibrary,
                            kOldDriver, kOldDevice, kArchitectureMismatch, kBadShape}) {
    candidates.ScaleWeight(cause, kCounterEvidence);
  }
  candidates.ScaleWeight(kLibraryOutOfMemory, 1.5, log.FindMatch(PatternRole::kProgress));
}

void WeighStartupMemory(const LogScanner& log, const PatternMatch& failure,
                        CandidateCauses& candidates) {
  std::optional<double> total_bytes;
  std::optional<double> free_bytes;
  const PatternMatch* evidence = log.FindMatch(PatternRole::kStartupMemory);
  if (evidence != nullptr && evidence->line <= failure.line) {
    total_bytes = ParseNumberAfter(evidence->context, {"totalmemory", "devicememorysize", "mib /"});
    free_bytes = ParseNumberAfter(evidence->context, {"freememory", "\nfree memory"});
    const std::optional<double> used_bytes = ParseNumberBefore(evidence->context, {"mib /"});
    if (total_bytes && used_bytes) free_bytes = *total_bytes - *used_bytes;
  }
  // TensorFlow preallocates the free memory minus a margin, unless a fraction or a limit is set.
  const PatternMatch* pool = log.FindMatch(PatternRole::kTensorFlowPool);
  if (!free_bytes && pool != nullptr && log.FindMatch(PatternRole::kFraction) == nullptr) {
    evidence = pool;
    free_bytes = ParseNumberBefore(pool->context, {" mb memory"});
    if (free_bytes) candidates.ScaleWeight(kPoolPreallocated, 1, pool);
  }
  if (!free_bytes) return;
  if (total_bytes ? *free_bytes < *total_bytes / 2 : *free_bytes < kGiB) {
    candidates.ScaleWeight(kOtherProcessesUseMemory, kStrongEvidence, evidence);
  } else if (total_bytes && *free_bytes > *total_bytes * 0.75) {
    candidates.ScaleWeight(kOtherProcessesUseMemory, kCounterEvidence);
  }
}

void WeighFreeAtFailure(const LogScanner& log, CandidateCauses& candidates) {
  const PatternMatch* evidence = log.FindMatch(PatternRole::kFreeAtFailure);
  if (evidence == nullptr) return;
  const std::optional<double> free_bytes =
      ParseNumberBefore(evidence->context, {" bytes free", " is free"});
  if (!free_bytes) return;
  if (*free_bytes >= internal::kLibrarySufficientFreeBytes)
    candidates.ScaleGpuMemoryWeights(kExcluded, evidence);
  if (*free_bytes >= kGiB) candidates.ScaleGpuMemoryWeights(kCounterEvidence, evidence);
  if (*free_bytes < 256 * kMiB) candidates.ScaleGpuMemoryWeights(kStrongEvidence, evidence);
}

void WeighFraction(const LogScanner& log, CandidateCauses& candidates) {
  const PatternMatch* evidence = log.FindMatch(PatternRole::kFraction);
  if (evidence == nullptr) return;
  const Text text = evidence->context;
  const std::optional<double> fraction = ParseNumberAfter(text, {"_fraction", "_fraction=."});
  if (!fraction) return;
  // A fraction without a leading zero (".50" in JAX's manual) is parsed as an integer.
  double normalized_fraction = *fraction;
  while (normalized_fraction > 1) normalized_fraction /= 10;
  candidates.ScaleWeight(kPoolPreallocated, kCounterEvidence);
  candidates.ScaleWeight(kFractionTooHigh,
                         normalized_fraction >= 0.8 ? kStrongEvidence : kCounterEvidence, evidence);
  if (normalized_fraction <= 0.5 && candidates.HasCause(kJobTooLarge)) {
    candidates.AddCause(kLimitTooLow);
    candidates.ScaleWeight(kLimitTooLow, kWeakEvidence, evidence);
  }
}

void WeighCapability(const LogScanner& log, CandidateCauses& candidates) {
  const std::optional<double> capability = ParseComputeCapability(log);
  if (!capability) return;
  const PatternMatch* evidence = log.FindMatch(PatternRole::kCapability);
  // Every cuDNN requires compute capability 3.0 and supports 7.5. Between the two, the device is a
  // candidate only if the failure is a missing kernel.
  if (*capability < 3 ||
      (*capability < 7.5 && candidates.HasCause(kOldDevice) &&
       !candidates.HasCause(kLibraryOutOfMemory) && !candidates.HasCause(kPoolPreallocated))) {
    candidates.ScaleWeight(kOldDevice, kStrongEvidence, evidence);
  } else {
    candidates.ScaleWeight(kOldDevice, kExcluded);
  }
  if (const PatternMatch* cuda10 = log.FindMatch(PatternRole::kCuda10);
      cuda10 != nullptr && *capability >= 8) {
    candidates.ScaleWeight(kArchitectureMismatch, kStrongEvidence, evidence);
    candidates.ScaleWeight(kArchitectureMismatch, 1, cuda10);
  }
}

}  // namespace

const Framework* DetectFramework(const LogScanner& log) {
  const LogPattern* first_pattern = nullptr;
  for (const PatternMatch& match : log.matches()) {
    if (match.pattern->framework != nullptr && !match.pattern->framework->is_launcher &&
        (first_pattern == nullptr || match.pattern < first_pattern))
      first_pattern = match.pattern;
  }
  return first_pattern != nullptr ? first_pattern->framework : nullptr;
}

std::vector<const Framework*> DetectLaunchers(const LogScanner& log) {
  std::vector<const Framework*> launchers;
  for (const PatternMatch& match : log.matches()) {
    const Framework* framework = match.pattern->framework;
    if (framework != nullptr && framework->is_launcher) launchers.push_back(framework);
  }
  return launchers;
}

std::optional<double> ParseComputeCapability(const LogScanner& log) {
  const PatternMatch* match = log.FindMatch(PatternRole::kCapability);
  if (match == nullptr) return std::nullopt;
  const std::optional<double> number =
      ParseNumberAfter(match->context, {"capability sm_", "capability (cc)", "capability"});
  if (!number) return std::nullopt;
  // 8.6 is also written as sm_86, and by Darknet as 860.
  return *number / (*number >= 200 ? 100 : *number >= 20 ? 10 : 1);
}

void WeighLogContext(const LogScanner& log, const PatternMatch& failure,
                     CandidateCauses& candidates) {
  for (const PatternMatch& match : log.matches()) {
    if (match.pattern->role != PatternRole::kHint) continue;
    for (const Cause cause : match.pattern->causes)
      candidates.ScaleWeight(cause, kWeakEvidence, &match);
  }
  WeighFramework(log, candidates);
  WeighProgress(log, failure, candidates);
  WeighStartupMemory(log, failure, candidates);
  WeighFreeAtFailure(log, candidates);
  WeighFraction(log, candidates);
  WeighCapability(log, candidates);
}

}  // namespace millpond::doctor
