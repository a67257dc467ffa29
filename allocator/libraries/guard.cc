#include "allocator/libraries/guard.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "allocator/base/causes.h"
#include "allocator/driver/cudnn_api.h"
#include "allocator/memory/process_quota.h"
#include "allocator/pool/reclaimer.h"

namespace millpond::internal {
namespace {

// A library does not report how many bytes it needs, so each retry doubles the release.
constexpr std::size_t kInitialReleaseBytes = 64 * kMiB;

[[noreturn]] void ThrowLibraryError(const LibraryStatus& classification,
                                    const std::string& description, std::size_t free_bytes) {
  switch (classification.cause) {
    case LibraryStatus::kVersion:
      throw Error(ErrorCode::kNoLibrary,
                  description +
                      ". The library is incompatible with the driver, the device or its own "
                      "sublibraries. " +
                      FormatAdvice("Memory is not the cause", Cause::kMixedLibraries));
    case LibraryStatus::kBadParameter:
      throw Error(ErrorCode::kLibrary, description + ". " + FormatAdvice(Cause::kBadArgument) +
                                           " Memory is not the cause.");
    default:
      throw Error(ErrorCode::kLibrary,
                  absl::StrCat(description,
                               ". GPU memory is not the likely cause: ", FormatSize(free_bytes),
                               " is free. `millpond doctor` checks the driver and the libraries."));
  }
}

}  // namespace

void Guard::Recover(const GuardedCall& call, bool in_capture, int status,
                    const std::function<int()>& invoke) {
  RequireUsableCuda();
  const auto deliver_events = impl_.events().DeliverOnExit();
  Reclaimer reclaimer = impl_.CreateReclaimer();
  for (std::size_t release = kInitialReleaseBytes;;
       release = std::min(2 * release, kLargestRequest)) {
    const LibraryStatus classification = call.read_status(status);
    if (classification.cause == LibraryStatus::kSuccess) return;
    const std::string description = absl::StrCat(call.name, " returned ", classification.status);
    MemoryBudget budget;
    try {
      budget = impl_.memory().GetBudget();
    } catch (const Error& error) {
      throw Error(error.code(), absl::StrCat(description, ", and then ", error.what()));
    }
    if (classification.cause != LibraryStatus::kOutOfMemory &&
        (classification.cause != LibraryStatus::kPossibleOutOfMemory ||
         budget.available_to_process >= kLibrarySufficientFreeBytes)) {
      ThrowLibraryError(classification, description, budget.device_free_bytes);
    }

    const ReclaimRequest request{.requested_bytes = budget.available_to_process + 1,
                                 .missing_bytes = release,
                                 .is_capturing = in_capture,
                                 .is_for_pool = false,
                                 .failed_call = description,
                                 .was_retried = call.may_repeat};
    do {
      if (!call.may_repeat || !reclaimer.RunNextStage(request)) reclaimer.ThrowOutOfMemory(request);
    } while (impl_.memory().GetBudget().device_free_bytes <= budget.device_free_bytes);
    ++retries_;
    status = invoke();
  }
}

void Guard::ReclaimOverQuota(const GuardedCall& call, bool in_capture) {
  const auto deliver_events = impl_.events().DeliverOnExit();
  Reclaimer reclaimer = impl_.CreateReclaimer();
  while (GetProcessQuota().is_set()) {
    const MemoryBudget budget = impl_.memory().GetBudget();
    if (!budget.quota_bytes || budget.quota_used_bytes <= *budget.quota_bytes) return;
    const std::size_t excess_bytes = budget.quota_used_bytes - *budget.quota_bytes;
    const ReclaimRequest request{.requested_bytes = excess_bytes,
                                 .missing_bytes = excess_bytes,
                                 .is_capturing = in_capture,
                                 .is_for_pool = false,
                                 .failed_call = absl::StrCat(call.name, " exceeded the quota")};
    if (!reclaimer.RunNextStage(request)) reclaimer.ThrowOutOfMemory(request);
  }
}

LibraryStatus ExplainCudnnStatus(int status) {
  LibraryStatus classification = CudnnStatus(status);
  if (classification.cause == LibraryStatus::kSuccess) return classification;
  std::array<char, 512> last_error{};
  Cudnn().last_error(last_error.data(), last_error.size() - 1);
  if (last_error[0] != '\0') absl::StrAppend(&classification.status, " (", last_error.data(), ")");
  if (classification.cause == LibraryStatus::kVersion)
    absl::StrAppend(&classification.status, ". ", DescribeCudnn());
  return classification;
}

}  // namespace millpond::internal
