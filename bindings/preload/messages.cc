#include "bindings/preload/messages.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <map>

#include "absl/strings/str_format.h"
#include "allocator/base/mutex.h"
#include "allocator/driver/api.h"
#include "bindings/preload/devices.h"
#include "bindings/preload/fatal_signals.h"
#include "bindings/preload/frameworks.h"
#include "millpond/size.h"

namespace millpond::preload {
namespace {

constexpr std::size_t kMinBypassWarningBytes = 64 * kMiB;

struct AllocationTotals {
  internal::Mutex mutex;
  std::map<std::pair<std::string_view, AllocationKind>, std::size_t> bytes ABSL_GUARDED_BY(mutex);
};

AllocationTotals& GetAllocationTotals() {
  static AllocationTotals& totals = *new AllocationTotals;
  return totals;
}

void PrintMessage(const std::string& text) { absl::FPrintF(stderr, "millpond: %s\n", text); }

const Framework* FindFramework(std::string_view client) {
  const auto* found = std::ranges::find(kFrameworks, client, &Framework::client);
  return found != kFrameworks.end() ? found : nullptr;
}

bool IsSetTo(const Framework& framework, const char* expected) {
  const char* value = framework.variable != nullptr ? std::getenv(framework.variable) : nullptr;
  return value != nullptr && std::string_view(value) == expected;
}

void PrintBypassWarnings(bool is_summary) {
  static constexpr std::array kReasons = {
      "uses its own pool",
      "calls cuMemCreate",
      "uses managed memory",
      "uses a non-primary context",
      "uses a CUmemoryPool with non-default properties",
      "requires cuMemAlloc memory",
      "runs with an RDMA library or torch_memory_saver, which require cuMemAlloc memory"};
  AllocationTotals& totals = GetAllocationTotals();
  const internal::MutexLock lock(totals.mutex);
  for (const auto& [key, bytes] : totals.bytes) {
    const auto& [client, kind] = key;
    if (kind >= AllocationKind::kPlainRequested ? !is_summary : bytes < kMinBypassWarningBytes)
      continue;
    const Framework* framework = FindFramework(client);
    if (kind == AllocationKind::kSynchronous &&
        (framework == nullptr || IsSetTo(*framework, framework->plain_allocation_value)))
      continue;
    std::string text =
        absl::StrFormat("%s bypassed the pool for %s in total, because it %s.", std::string(client),
                        FormatSize(bytes), kReasons.at(static_cast<std::size_t>(kind)));
    if (framework != nullptr && framework->variable != nullptr &&
        !IsSetTo(*framework, framework->unpooled_value)) {
      absl::StrAppendFormat(&text, " Set %s=%s.", framework->variable, framework->unpooled_value);
    }
    PrintMessage(text);
  }
}

void PrintSummary() {
  const std::string process = absl::StrFormat("%s (%d)", program_invocation_short_name, getpid());
  const std::vector<UsageSummary> summaries = SummarizeUsage();
  for (const UsageSummary& summary : summaries) {
    std::string text = absl::StrFormat(
        "%s %s GPU %d: %d allocations, %d failures; at the peak %s live and %s held", process,
        summary.memory == Memory::kDevice ? "on" : "in pinned host memory for",
        summary.device.ordinal(), summary.allocations, summary.failures,
        FormatSize(summary.peak_live_bytes), FormatSize(summary.peak_held_bytes));
    if (summary.pool_count > 1) {
      absl::StrAppendFormat(&text, " in the largest of %d pools", summary.pool_count);
    }
    for (const ClientUsage& usage : summary.clients) {
      absl::StrAppendFormat(&text, "\n  %s: %d allocations, peak %s", usage.client.name().data(),
                            usage.allocations, FormatSize(usage.peak_live_bytes));
    }
    PrintMessage(text);
  }
  if (summaries.empty())
    PrintMessage(process + " loaded CUDA, but allocated nothing through Millpond.");
}

// A forked child inherits its parent's statistics, so it must not print them.
const int loading_process_id = getpid();

[[gnu::destructor]] void PrintExitMessages() {
  static std::atomic<bool> has_printed = false;
  if (getpid() != loading_process_id || has_printed.exchange(true)) return;
  const bool is_summary = std::getenv(kSummaryVariable) != nullptr;
  if (is_summary) PrintSummary();
  PrintBypassWarnings(is_summary);
}

[[gnu::constructor]] void InstallSummaryHandlers() {
  if (std::getenv(kSummaryVariable) != nullptr) RunBeforeFatalSignal(PrintExitMessages);
}

}  // namespace

void PrintOutOfMemoryOnce(const Error& error) {
  static std::atomic<bool> has_printed = false;
  if (error.code() == ErrorCode::kOutOfMemory && !has_printed.exchange(true))
    PrintMessage(error.what());
}

void PrintStickyErrorOnce(CUresult result, const char* call) {
  static std::atomic<bool> has_printed = false;
  // Formatting an error initializes the driver, which a failed symbol lookup must not do.
  if (result < CUDA_ERROR_ECC_UNCORRECTABLE || result == CUDA_ERROR_NOT_FOUND || has_printed)
    return;
  try {
    internal::ThrowDriverError(result, call);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kDeviceFault && !has_printed.exchange(true))
      PrintMessage(error.what());
  }
}

void CountAllocation(const Caller& caller, AllocationKind kind, std::size_t bytes) {
  if (!caller.client) return;
  AllocationTotals& totals = GetAllocationTotals();
  const internal::MutexLock lock(totals.mutex);
  totals.bytes[{caller.client.name(), kind}] += bytes;
}

}  // namespace millpond::preload

// Python calls it after a KeyboardInterrupt, since it then kills itself and runs no destructor.
extern "C" __attribute__((visibility("default"))) void MillpondPrintExitMessages() {
  millpond::preload::PrintExitMessages();
}
