// Parses the sizes in the out-of-memory messages of other allocators.
#pragma once

#include <optional>

#include "bindings/cli/doctor/log/scanner.h"

namespace millpond::doctor {

// From the first line of a multi-line message to its last.
inline constexpr std::uint64_t kMaxMessageLineCount = 8;

// The state of the whole device, which only PyTorch reports.
struct MemoryUsage {
  double requested_bytes;
  double total_bytes;
  double free_bytes;
  double allocated_bytes;
  double cached_bytes;
  double other_process_bytes;
  std::optional<double> limit_bytes;
};

// What most allocators report: the request, and sometimes more.
struct FailedRequest {
  double requested_bytes;
  std::optional<double> total_bytes;
  std::optional<double> free_bytes;
  std::optional<double> allocated_bytes;
  std::optional<double> limit_bytes;
};

std::optional<MemoryUsage> ParseMemoryUsage(const LogScanner& log, const PatternMatch& failure);
std::optional<FailedRequest> ParseFailedRequest(const LogScanner& log, const PatternMatch& failure);

}  // namespace millpond::doctor
