#pragma once

#include <cstdint>
#include <iostream>
#include <sstream>
#include <utility>
#include <vector>

#include "bench/emulator/emulator.h"

namespace millpond::emulator {

// Thrown by the model. RunDriverCall catches it and returns `result`.
struct DriverError {
  CUresult result = CUDA_ERROR_UNKNOWN;
};

inline void Require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw DriverError{error};
}

inline const void* AsPointer(std::uintptr_t address) {
  return reinterpret_cast<const void*>(address);
}

class ViolationLog {
 public:
  // `shared_count`, unless null, counts the violations of all processes on a shared device.
  explicit ViolationLog(std::atomic<std::uint64_t>* shared_count) : shared_count_(shared_count) {}

  template <typename... Parts>
  void Report(ViolationKind kind, const Parts&... parts) {
    if (shared_count_ != nullptr) ++*shared_count_;
    if (count_++ >= kMaxStoredViolations) return;
    std::ostringstream text;
    (text << ... << parts);
    violations_.push_back({kind, text.str()});
    if (is_logging_enabled_) std::cerr << "Millpond emulator: " << text.str() << '\n';
  }

  // Reports a violation and fails the current driver call with `result`.
  template <typename... Parts>
  [[noreturn]] void ReportAndThrow(ViolationKind kind, CUresult result, const Parts&... parts) {
    Report(kind, parts...);
    throw DriverError{result};
  }

  // Stops printing to stderr, for callers that read the violations with TakeViolations.
  void DisableLogging() { is_logging_enabled_ = false; }

  std::uint64_t count() const { return count_; }
  std::vector<Violation> TakeViolations() {
    if (shared_count_ != nullptr) *shared_count_ -= count_;
    count_ = 0;
    return std::exchange(violations_, {});
  }

 private:
  static constexpr std::uint64_t kMaxStoredViolations = 16;

  std::atomic<std::uint64_t>* shared_count_;
  bool is_logging_enabled_ = true;
  std::uint64_t count_ = 0;
  std::vector<Violation> violations_;
};

}  // namespace millpond::emulator
