// Runs driver and library calls in a subprocess, because a broken installation can crash or hang
// the caller.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

using Timeout = std::chrono::duration<double>;

// Records results in the subprocess. They remain readable if it crashes.
class ProbeWriter {
 public:
  explicit ProbeWriter(int descriptor) : descriptor_(descriptor) {}

  void WriteRecord(Text key, const absl::AlphaNum& value) const;
  // Sets the call that a later crash or timeout is attributed to.
  void BeginCall(Text call) const;

 private:
  int descriptor_;
};

struct ProbeResult {
  std::optional<std::string> FindValue(const std::string& key) const;
  std::optional<std::int64_t> FindNumber(const std::string& key) const;

  std::multimap<std::string, std::string> records;
  std::string output;   // The tail of the subprocess's stdout and stderr.
  std::string failure;  // Describes the crash, timeout or exception. Empty on success.
};

// The calling process must be single-threaded and must not have initialized CUDA.
ProbeResult RunInSubprocess(Timeout timeout, const std::function<void(const ProbeWriter&)>& probe);

}  // namespace millpond::doctor
