#include "bindings/cli/doctor/log/memory_usage.h"

#include "bindings/cli/doctor/log/numbers.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

// Typical memory of a process outside PyTorch's cache: its context and libraries.
constexpr double kContextBytesEstimate = kGiB;

std::string JoinUsageLines(const LogScanner& log, const PatternMatch& failure) {
  std::string message;
  for (const PatternMatch& match : log.matches()) {
    if (match.pattern->role == PatternRole::kUsageLine &&
        match.line - failure.line <= kMaxMessageLineCount) {
      message += match.context;
    }
  }
  return message;
}

// Accepts the three formats that PyTorch releases have used.
std::optional<MemoryUsage> ParsePyTorchMessage(Text message) {
  const auto requested_bytes = ParseNumberAfter(message, {"tried to allocate"});
  const auto total_bytes = ParseNumberAfter(message, {"total capacity of", "total capacty of"});
  const auto legacy_total_bytes = ParseNumberBefore(message, {" total capacity;"});
  const auto free_bytes = ParseNumberBefore(message, {" is free", " free;"});
  const auto allocated_bytes =
      ParseNumberBefore(message, {" is allocated by pytorch", " already allocated"});
  if (!requested_bytes || !(total_bytes || legacy_total_bytes) || !free_bytes || !allocated_bytes)
    return std::nullopt;
  MemoryUsage usage{*requested_bytes, total_bytes ? *total_bytes : *legacy_total_bytes, *free_bytes,
                    *allocated_bytes};
  const auto reserved_bytes = ParseNumberBefore(message, {" reserved in total"});
  usage.cached_bytes =
      reserved_bytes
          ? *reserved_bytes - *allocated_bytes
          : ParseNumberBefore(message, {" is reserved by pytorch but", " cached)"}).value_or(0);
  const double process_bytes =
      ParseNumberAfter(message, {"this process has"})
          .value_or(usage.allocated_bytes + usage.cached_bytes + kContextBytesEstimate);
  usage.other_process_bytes = usage.total_bytes - usage.free_bytes - process_bytes;
  usage.limit_bytes = ParseNumberBefore(message, {" allowed;"});
  return usage;
}

// The multi-line message of PyTorch's cudaMallocAsync backend.
std::optional<MemoryUsage> ParseAsyncBackendMessage(Text message) {
  const auto requested_bytes = ParseNumberAfter(message, {"requested"});
  const auto total_bytes = ParseNumberAfter(message, {"device limit"});
  const auto free_bytes = ParseNumberAfter(message, {"(according to cuda)"});
  const auto allocated_bytes = ParseNumberAfter(message, {"currently allocated"});
  if (!requested_bytes || !total_bytes || !free_bytes || !allocated_bytes) return std::nullopt;
  // The message omits the driver pool's cache, so the other processes' usage is unknown.
  MemoryUsage usage{*requested_bytes, *total_bytes, *free_bytes, *allocated_bytes};
  const auto limit_bytes = ParseNumberAfter(message, {kAsyncBackendLimitLabel});
  if (limit_bytes && *allocated_bytes + *requested_bytes > *limit_bytes)
    usage.limit_bytes = limit_bytes;
  return usage;
}

}  // namespace

std::optional<MemoryUsage> ParseMemoryUsage(const LogScanner& log, const PatternMatch& failure) {
  const std::optional<MemoryUsage> usage = ParsePyTorchMessage(failure.context);
  return usage ? usage : ParseAsyncBackendMessage(JoinUsageLines(log, failure));
}

std::optional<FailedRequest> ParseFailedRequest(const LogScanner& log,
                                                const PatternMatch& failure) {
  const std::string message = failure.context + JoinUsageLines(log, failure);
  const auto requested_bytes =
      ParseNumberAfter(message, {"requested memory", "requested size was", "amount of gpu memory",
                                 "requested bytes of", "buffer of size", "allocate request for",
                                 "to allocate", "allocating"});
  if (!requested_bytes) return std::nullopt;
  const PatternMatch* device = log.FindMatch(PatternRole::kDeviceTotal);
  return FailedRequest{
      .requested_bytes = *requested_bytes,
      .total_bytes = device == nullptr
                         ? std::nullopt
                         : ParseNumberAfter(device->context, {"total vram", "totalmemory",
                                                              "devicememorysize", "global memory"}),
      .free_bytes = ParseNumberAfter(message, {"- free memory"}),
      .allocated_bytes = ParseNumberAfter(message, {"allocated so far"}),
      .limit_bytes = ParseNumberAfter(message, {"limit set to"})};
}

}  // namespace millpond::doctor
