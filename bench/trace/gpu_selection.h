// Selects one GPU of a file that covers several.
#pragma once

#include <cstddef>
#include <map>
#include <optional>

#include "bench/trace/trace.h"

namespace millpond::bench {

inline constexpr std::size_t kMaxGpuCount = 256;

struct GpuActivity {
  std::optional<double> last_failure_time;
  bool has_allocated_since_failure = false;
  std::size_t entry_count = 0;
  std::size_t segment_count = 0;

  void RecordFailure(double time) {
    last_failure_time = time;
    has_allocated_since_failure = false;
  }
  void RecordAllocation() { has_allocated_since_failure = true; }
};

// Returns `requested_gpu`, by default the GPU that failed, and otherwise the one with the most
// entries. `gpus` must not be empty. Throws Error (kInvalidArgument) if it lacks `requested_gpu`.
std::size_t SelectGpu(const std::map<std::size_t, GpuActivity>& gpus,
                      std::optional<std::size_t> requested_gpu, TraceBuilder& builder);

}  // namespace millpond::bench
