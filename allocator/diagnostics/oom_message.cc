// Formats the message of OutOfMemory.
#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "allocator/base/arithmetic.h"
#include "allocator/base/causes.h"
#include "allocator/base/text.h"
#include "millpond/error.h"
#include "millpond/size.h"

namespace millpond {
namespace {

using internal::Cause;
using internal::SaturatingSubtract;

// Other processes are reported as the cause only if they use over 1/10 of device memory.
constexpr std::size_t kOtherProcessesDivisor = 10;
constexpr std::size_t kMaxClientCount = 5;
constexpr std::size_t kMaxClientNameBytes = 60;

struct Diagnosis {
  Cause cause;
  std::string observation;
  std::string advice;
};

std::string FormatClientName(Client client) {
  return internal::SanitizeText(client.name().substr(0, kMaxClientNameBytes));
}

Diagnosis MakeDiagnosis(Cause cause, absl::string_view observation = "") {
  const internal::CauseInfo& info = GetCauseInfo(cause);
  return {cause, std::string(observation.empty() ? info.summary : observation),
          std::string(info.advice)};
}

Diagnosis AddAlternative(Diagnosis diagnosis, const Diagnosis& alternative) {
  absl::StrAppend(&diagnosis.advice, " Otherwise: ", alternative.observation, ". ",
                  alternative.advice);
  return diagnosis;
}

bool HasLargeOtherProcesses(const Shortage& shortage) {
  return shortage.others_bytes > shortage.card_total_bytes / kOtherProcessesDivisor;
}

// The bytes that `shortage.bound` still allows, ignoring the device's free memory.
std::size_t GetBytesUnderBound(const Shortage& shortage) {
  std::size_t used_bytes = shortage.pool.held_bytes;
  if (shortage.bound == Bound::kQuota) {
    used_bytes = shortage.quota_used_bytes;
  } else if (shortage.bound != Bound::kLimit) {
    used_bytes += shortage.other_pools_bytes + shortage.outside_pools_bytes.value_or(0);
  }
  return SaturatingSubtract(shortage.bound_bytes, used_bytes);
}

Diagnosis DiagnoseLibraryCall(const Shortage& shortage) {
  if (!shortage.was_retried) {
    Diagnosis diagnosis = MakeDiagnosis(Cause::kLibraryOutOfMemory);
    diagnosis.advice.insert(0,
                            "The call may have written part of its output, so it was not repeated. "
                            "Call MakeRoom before it. ");
    return diagnosis;
  }
  if (shortage.bound != Bound::kCard &&
      GetBytesUnderBound(shortage) < internal::kLibrarySufficientFreeBytes) {
    return MakeDiagnosis(Cause::kLimitTooLow);
  }
  if (shortage.card_free_bytes >= internal::kLibrarySufficientFreeBytes) {
    return MakeDiagnosis(Cause::kMixedLibraries,
                         absl::StrCat("The device has ", FormatSize(shortage.card_free_bytes),
                                      " free, so host memory may have run out, or the library may "
                                      "be incompatible with the driver or the device"));
  }
  Diagnosis library =
      MakeDiagnosis(Cause::kLibraryOutOfMemory,
                    "Allocated blocks leave too little device memory for the library");
  if (!HasLargeOtherProcesses(shortage)) return library;
  return AddAlternative(MakeDiagnosis(Cause::kOtherProcessesUseMemory), library);
}

Diagnosis DiagnosePinnedAllocation(const Shortage& shortage) {
  if (shortage.bound == Bound::kCard) return MakeDiagnosis(Cause::kPinnedMemory);
  return {Cause::kPinnedMemory, "The pinned memory pool has reached its limit",
          "Pin less memory at a time, or raise the pool's limit."};
}

std::string FormatPinningBlocks(const Shortage& shortage) {
  if (shortage.pinning_blocks.empty()) return "";
  return ". They include " +
         absl::StrJoin(
             shortage.pinning_blocks, ", ", [](std::string* text, const BlockInfo& block) {
               absl::StrAppendFormat(text, "%s at %#x", FormatSize(block.requested), block.address);
               if (block.client) absl::StrAppend(text, " (", FormatClientName(block.client), ")");
             });
}

Diagnosis DiagnoseUnusableCache(const Shortage& shortage) {
  if (shortage.pool.backing == Backing::kSegments) {
    return MakeDiagnosis(Cause::kFragmentation,
                         "The cached memory is in segments that also contain allocated blocks, and "
                         "it cannot be defragmented without virtual memory management" +
                             FormatPinningBlocks(shortage));
  }
  if (!shortage.pinning_blocks.empty()) {
    return MakeDiagnosis(Cause::kFragmentation,
                         absl::StrCat(FormatSize(shortage.pool.cached_bytes),
                                      " is cached in pages that allocated blocks pin",
                                      FormatPinningBlocks(shortage)));
  }
  return MakeDiagnosis(Cause::kJobTooLarge,
                       absl::StrFormat("cached_bytes=%s is fragmented into blocks smaller than a "
                                       "page, or the driver failed the allocation with %s free",
                                       FormatSize(shortage.pool.cached_bytes),
                                       FormatSize(shortage.card_free_bytes)));
}

Diagnosis DiagnoseDeviceAllocation(const Shortage& shortage) {
  if (shortage.requested_bytes > shortage.card_total_bytes) {
    return MakeDiagnosis(Cause::kRequestExceedsDevice);
  }
  const Statistics& pool = shortage.pool;
  const std::size_t available_bytes =
      std::min(shortage.card_free_bytes, GetBytesUnderBound(shortage));
  // With no cache, the request needs whole pages.
  const std::size_t needed_bytes = pool.cached_bytes == 0
                                       ? internal::RoundUp(shortage.requested_bytes, 2 * kMiB)
                                       : shortage.requested_bytes;
  const std::size_t missing_bytes =
      SaturatingSubtract(needed_bytes, available_bytes + pool.cached_bytes);
  if (shortage.in_capture && missing_bytes <= pool.pending_bytes) {
    return MakeDiagnosis(Cause::kCapture);
  }
  if (missing_bytes == 0) return DiagnoseUnusableCache(shortage);

  Diagnosis too_large = MakeDiagnosis(
      Cause::kJobTooLarge, "Allocated memory must shrink by at least " + FormatSize(missing_bytes));
  if (pool.pending_bytes >= missing_bytes) {
    return AddAlternative(MakeDiagnosis(Cause::kHeldByGraphs), too_large);
  }
  if (shortage.bound != Bound::kCard &&
      shortage.card_free_bytes >= available_bytes + missing_bytes) {
    return AddAlternative(MakeDiagnosis(Cause::kLimitTooLow), too_large);
  }
  if (shortage.bound == Bound::kCard && shortage.others_bytes >= missing_bytes &&
      HasLargeOtherProcesses(shortage)) {
    return AddAlternative(MakeDiagnosis(Cause::kOtherProcessesUseMemory), too_large);
  }
  return too_large;
}

Diagnosis DiagnoseFailure(const Shortage& shortage) {
  if (!shortage.failed_call.empty()) return DiagnoseLibraryCall(shortage);
  return shortage.is_host_memory ? DiagnosePinnedAllocation(shortage)
                                 : DiagnoseDeviceAllocation(shortage);
}

std::string FormatRequest(const Shortage& shortage) {
  return absl::StrCat(
      shortage.is_host_memory ? "Out of pinned host memory"
                              : absl::StrCat("Out of memory on GPU ", shortage.device.ordinal()),
      ": ",
      shortage.failed_call.empty() ? "requested " + FormatSize(shortage.requested_bytes)
                                   : shortage.failed_call);
}

std::string FormatDeviceUsage(const Shortage& shortage) {
  if (shortage.is_host_memory)
    return absl::StrCat("Host:   ", FormatSize(shortage.card_total_bytes), " total");
  std::string text =
      absl::StrFormat("Device: %s total, %s free", FormatSize(shortage.card_total_bytes),
                      FormatSize(shortage.card_free_bytes));
  if (shortage.other_pools_bytes > 0) {
    absl::StrAppend(&text, ", ", FormatSize(shortage.other_pools_bytes), " in other pools");
  }
  if (shortage.outside_pools_bytes) {
    absl::StrAppend(&text, ", ", FormatSize(*shortage.outside_pools_bytes),
                    " in this process's context and libraries");
  }
  return absl::StrCat(text, ", ", FormatSize(shortage.others_bytes), " used by other processes",
                      shortage.outside_pools_bytes ? "" : " or by this one outside Millpond");
}

std::string FormatBound(const Shortage& shortage) {
  const std::string size = FormatSize(shortage.bound_bytes);
  switch (shortage.bound) {
    case Bound::kLimit:
      return absl::StrCat("the limit option, ", size, ", which counts this pool's reserved memory");
    case Bound::kFraction:
      return absl::StrCat("the fraction option, ", size, " of the device, which counts ",
                          shortage.outside_pools_bytes
                              ? "every pool, the context and the libraries"
                              : "every pool (NVML cannot report this process's other memory)");
    case Bound::kQuota:
      return absl::StrCat("the process's quota, ", size, ", of which its pools and libraries use ",
                          FormatSize(shortage.quota_used_bytes));
    case Bound::kCard:
      break;
  }
  return shortage.is_host_memory ? "host memory" : "device memory";
}

std::string FormatPoolUsage(const Statistics& pool) {
  return absl::StrFormat("%s allocated in %d block%s, %s cached, %s pending, %s reserved%s",
                         FormatSize(pool.live_bytes), pool.live_blocks,
                         pool.live_blocks == 1 ? "" : "s", FormatSize(pool.cached_bytes),
                         FormatSize(pool.pending_bytes), FormatSize(pool.held_bytes),
                         pool.backing == Backing::kSegments ? " in segments" : "");
}

std::string FormatLargestBlocks(const Shortage& shortage) {
  if (shortage.largest_blocks.empty()) return "";
  const auto append_block = [](std::string* text, const BlockInfo& block) {
    text->append(FormatSize(block.requested));
    if (block.client) absl::StrAppend(text, " (", FormatClientName(block.client), ")");
  };
  return absl::StrCat("\n  Blocks: largest first, ",
                      absl::StrJoin(shortage.largest_blocks, ", ", append_block), ".");
}

std::string FormatLargestClients(std::vector<ClientUsage> clients) {
  std::erase_if(clients, [](const ClientUsage& usage) { return usage.live_bytes == 0; });
  if (clients.empty()) return "";
  std::ranges::stable_sort(clients, std::greater(), &ClientUsage::live_bytes);
  clients.resize(std::min(clients.size(), kMaxClientCount));
  const auto append_client = [](std::string* text, const ClientUsage& usage) {
    absl::StrAppend(text, FormatClientName(usage.client), " has ", FormatSize(usage.live_bytes));
  };
  return absl::StrCat("\n  Client: ", absl::StrJoin(clients, ", ", append_client), ".");
}

std::string FormatNextSteps(const Shortage& shortage) {
  if (shortage.is_host_memory) return "";
  return "\n  Need:   The shortfall is a lower bound: later requests may need more. To measure the "
         "job's peak on an emulated device, run: millpond fit -- COMMAND"
         "\n  Report: To list every block, set the option oom_snapshot=oom.json and run: millpond "
         "report oom.json -o page.html";
}

std::string FormatOomMessage(const Shortage& shortage) {
  const std::string stages =
      absl::StrJoin(shortage.tried, ", ",
                    [](std::string* text, SlowPathStage stage) { text->append(Name(stage)); });
  Diagnosis diagnosis = DiagnoseFailure(shortage);
  if (shortage.sufficient_overflow_bytes > 0) {
    absl::StrAppend(&diagnosis.advice,
                    " The option host_overflow=", shortage.sufficient_overflow_bytes / kMiB,
                    "MiB or more would have served this request from slower host memory.");
  }
  return absl::StrFormat(
      "%s.\n"
      "  Pool:   %s.\n"
      "  %s.\n"
      "  Bound:  %s.\n"
      "  Tried:  %s.\n"
      "  Cause:  %s %s.\n"
      "  Advice: %s%s%s%s",
      FormatRequest(shortage), FormatPoolUsage(shortage.pool), FormatDeviceUsage(shortage),
      FormatBound(shortage),
      stages.empty() ? "nothing, since no release could free enough memory" : stages,
      FormatCauseTag(diagnosis.cause), diagnosis.observation, diagnosis.advice,
      FormatLargestBlocks(shortage), FormatLargestClients(shortage.clients),
      FormatNextSteps(shortage));
}

}  // namespace

std::string_view Name(SlowPathStage stage) {
  static constexpr std::array<std::string_view, kSlowPathStageCount> kNames = {
      "reuse completed blocks",
      "grow",
      "reuse across streams",
      "defragment",
      "release cache",
      "pressure callbacks",
      "synchronize deferred frees",
      "grow into headroom"};
  return kNames.at(static_cast<std::size_t>(stage));
}

OutOfMemory::OutOfMemory(Shortage shortage)
    : Error(ErrorCode::kOutOfMemory, FormatOomMessage(shortage)), shortage_(std::move(shortage)) {}

}  // namespace millpond
