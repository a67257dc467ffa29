#include "bench/trace/gpu_selection.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "allocator/base/errors.h"

namespace millpond::bench {

std::size_t SelectGpu(const std::map<std::size_t, GpuActivity>& gpus,
                      std::optional<std::size_t> requested_gpu, TraceBuilder& builder) {
  const std::string gpu_list = absl::StrJoin(
      gpus, ", ", [](std::string* text, const auto& gpu) { absl::StrAppend(text, gpu.first); });
  if (requested_gpu) {
    if (gpus.contains(*requested_gpu)) return *requested_gpu;
    ThrowInvalidArgument(
        absl::StrFormat("the file has no data for GPU %d, only for %s", *requested_gpu, gpu_list));
  }
  const auto& [number, selected] = *std::ranges::max_element(gpus, {}, [](const auto& gpu) {
    const GpuActivity& activity = gpu.second;
    const bool is_fatal = activity.last_failure_time && !activity.has_allocated_since_failure;
    return std::tuple(is_fatal, activity.last_failure_time, activity.entry_count,
                      activity.segment_count);
  });
  if (gpus.size() > 1) {
    builder.Warn(absl::StrFormat(
        "the file covers GPUs %s. Only GPU %d, which %s, is read. Select another with --gpu",
        gpu_list, number,
        selected.last_failure_time ? "ran out of memory" : "has the most entries"));
  }
  return number;
}

}  // namespace millpond::bench
