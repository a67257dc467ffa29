#include "bindings/cli/doctor/log/out_of_memory.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "allocator/base/causes.h"
#include "bindings/cli/doctor/log/frameworks.h"
#include "bindings/cli/doctor/log/log_context.h"
#include "bindings/cli/doctor/log/memory_usage.h"
#include "bindings/cli/doctor/log/millpond_messages.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

using enum Cause;

// From a traceback's last source line to its exception.
constexpr std::uint64_t kMaxCallLineDistance = 3;
// From a traceback's outer frames to its exception.
constexpr std::uint64_t kMaxTracebackLineCount = 40;
// Exceeds the memory of every GPU.
constexpr double kMaxDeviceBytes = 512 * kGiB;
// Usage that grows in this many consecutive iterations is past the warm-up.
constexpr std::uint64_t kMinGrowthCount = 3;

std::string FormatBytes(double bytes) {
  return FormatSize(static_cast<std::size_t>(std::max(bytes, 0.0)));
}

void ClassifyUsage(const MemoryUsage& usage, const PatternMatch& failure,
                   CandidateCauses& candidates) {
  const std::string other_usage =
      absl::StrCat("About ", FormatBytes(usage.other_process_bytes), " of the device's ",
                   FormatBytes(usage.total_bytes), " is used outside this job.");
  const std::string shortfall = absl::StrCat(
      "With ", FormatBytes(usage.allocated_bytes),
      " allocated, this request exceeded the free memory by ",
      FormatBytes(usage.requested_bytes - usage.free_bytes), "; later requests may need more.");
  const std::string cache_usage =
      absl::StrCat(FormatBytes(usage.cached_bytes), " is cached and unused, and the request is ",
                   FormatBytes(usage.requested_bytes), ".");
  // A request can fail with enough memory free, because the allocator rounds it up to a segment.
  const bool does_cache_cover_shortfall =
      usage.cached_bytes + usage.free_bytes >= usage.requested_bytes &&
      (usage.requested_bytes > usage.free_bytes || usage.cached_bytes >= usage.requested_bytes);
  if (usage.requested_bytes > usage.total_bytes) {
    candidates.SetCause(kRequestExceedsDevice, failure,
                        absl::StrCat("The request is ", FormatBytes(usage.requested_bytes), " of ",
                                     FormatBytes(usage.total_bytes), "."));
  } else if (usage.limit_bytes && usage.requested_bytes <= usage.free_bytes) {
    candidates.SetCause(kLimitTooLow, failure,
                        absl::StrCat("The limit is ", FormatBytes(*usage.limit_bytes), ", and ",
                                     FormatBytes(usage.free_bytes), " is free."));
  } else if (usage.requested_bytes + internal::kLibrarySufficientFreeBytes <= usage.free_bytes) {
    candidates.SetCause(
        kHostMemory, failure,
        absl::StrCat(
            "The driver failed to allocate ", FormatBytes(usage.requested_bytes), " with ",
            FormatBytes(usage.free_bytes),
            " free. On Windows and WSL, GPU memory must be backed by RAM or the page file."));
    candidates.AddCause(kOtherProcessesUseMemory);
  } else if (usage.other_process_bytes > usage.total_bytes / 4) {
    candidates.SetCause(kOtherProcessesUseMemory, failure, other_usage);
    if (usage.requested_bytes > usage.free_bytes + usage.other_process_bytes ||
        usage.allocated_bytes > usage.other_process_bytes)
      candidates.AddCause(kJobTooLarge, shortfall);
    if (does_cache_cover_shortfall) candidates.AddCause(kFragmentation, cache_usage);
  } else if (usage.cached_bytes + usage.free_bytes >= usage.requested_bytes &&
             usage.cached_bytes > usage.total_bytes / 8) {
    candidates.SetCause(kFragmentation, failure, cache_usage);
    candidates.AddCause(kJobTooLarge);
  } else {
    candidates.SetCause(kJobTooLarge, failure,
                        usage.requested_bytes > usage.free_bytes ? shortfall : "");
    if (does_cache_cover_shortfall) candidates.AddCause(kFragmentation, cache_usage);
    if (usage.other_process_bytes > usage.total_bytes / 10)
      candidates.AddCause(kOtherProcessesUseMemory, other_usage);
  }
}

// Returns whether the sizes determine the cause.
bool ClassifyRequest(const FailedRequest& request, const PatternMatch& failure,
                     CandidateCauses& candidates) {
  std::string sizes = "The request is " + FormatBytes(request.requested_bytes);
  for (const auto& [bytes, name] :
       {std::pair(request.allocated_bytes, "allocated"), std::pair(request.free_bytes, "free"),
        std::pair(request.limit_bytes, "limit"), std::pair(request.total_bytes, "device total")}) {
    if (bytes) absl::StrAppend(&sizes, "; ", name, ": ", FormatBytes(*bytes));
  }
  sizes += ".";
  if (request.requested_bytes > request.total_bytes.value_or(kMaxDeviceBytes)) {
    candidates.SetCause(kRequestExceedsDevice, failure, sizes);
    // Frameworks that allocate a model or a cache as one block have settings to shrink it.
    if (request.requested_bytes <= kMaxDeviceBytes) candidates.AddCause(kJobTooLarge);
    return true;
  }
  if (request.limit_bytes &&
      request.allocated_bytes.value_or(0) + request.requested_bytes > *request.limit_bytes) {
    candidates.SetCause(kLimitTooLow, failure, sizes);
    candidates.AddCause(kJobTooLarge);
    return true;
  }
  candidates.SetDetails(kJobTooLarge, sizes);
  return false;
}

// CUDA returns the same errors for pinned host memory as for device memory and invalid arguments.
const PatternMatch* FindFailedPinningCall(const LogScanner& log, const PatternMatch& failure,
                                          const CandidateCauses& candidates) {
  const PatternMatch* call = log.FindMatch(PatternRole::kPinningCall);
  const bool is_pinning_error = candidates.HasCause(kJobTooLarge) ||
                                absl::StrContains(failure.context, "error: invalid argument");
  return call != nullptr && is_pinning_error && failure.line - call->line <= kMaxCallLineDistance
             ? call
             : nullptr;
}

bool HasFailedWhileLoading(const LogScanner& log, const PatternMatch& failure) {
  const std::uint64_t line = log.GetLastLine(PatternRole::kModelLoading);
  return failure.steps_before == 0 && line > 0 && line + kMaxTracebackLineCount >= failure.line;
}

// The sizes at the failure do not show why the job's own allocations fill the device.
void AddCausesFromHistory(const LogScanner& log, const PatternMatch& failure,
                          CandidateCauses& candidates) {
  if (!candidates.HasCause(kJobTooLarge) ||
      failure.pattern->role != PatternRole::kRecoverableFailure)
    return;
  const PatternMatch* kv_cache = log.FindMatch(PatternRole::kKvCacheSized);
  if (kv_cache != nullptr && kv_cache->line <= failure.line) {
    candidates.AddCauseBefore(kJobTooLarge, kFractionTooHigh, *kv_cache);
  } else if (log.usage_growth_count() >= kMinGrowthCount) {
    candidates.AddCauseBefore(kJobTooLarge, kMemoryRetained,
                              *log.FindMatch(PatternRole::kUsageSample));
  } else if (!HasFailedWhileLoading(log, failure)) {
    const Framework* framework = DetectFramework(log);
    candidates.AddCause(framework != nullptr && framework->has_kv_cache ? kFractionTooHigh
                                                                        : kMemoryRetained);
  }
}

}  // namespace

void WeighEvidence(const LogScanner& log, const PatternMatch& first_failure,
                   const PatternMatch& failure, CandidateCauses& candidates) {
  const PatternMatch* advice = log.FindMatch(PatternRole::kMillpondAdvice);
  if (advice != nullptr && advice->line - failure.line <= kMaxMessageLineCount) {
    if (const std::optional<Cause> cause = ParseMillpondCause(advice->context)) {
      candidates.SetCause(*cause, *advice);
      if (failure.steps_before >= kMinRunningStepCount)
        AddCausesFromHistory(log, failure, candidates);
      return;
    }
  }
  if (const std::optional<MemoryUsage> usage = ParseMemoryUsage(log, failure)) {
    ClassifyUsage(*usage, failure, candidates);
  } else if (const PatternMatch* call = FindFailedPinningCall(log, failure, candidates)) {
    candidates.SetCause(kPinnedMemory, *call);
  } else {
    const std::optional<FailedRequest> request =
        candidates.HasCause(kJobTooLarge) ? ParseFailedRequest(log, failure) : std::nullopt;
    if (!request || !ClassifyRequest(*request, failure, candidates))
      WeighLogContext(log, first_failure, candidates);
  }
  AddCausesFromHistory(log, failure, candidates);
}

}  // namespace millpond::doctor
