#include <algorithm>

#include "bench/replay/replay.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kInitialMarginDivisor = 64;
constexpr std::size_t kMinStepBytes = 512;

std::size_t GetMaxCapacity(const Setup& setup) {
  if (setup.is_emulated) return 2 * kLargestRequest;
  const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
  return internal::Context::ReadMemory().free;
}

}  // namespace

Fit FindFit(const Trace& trace, Setup setup, std::size_t precision_divisor) {
  const auto replay_at = [&](std::size_t capacity) {
    setup.report_progress("trying " + FormatSize(capacity));
    setup.capacity = capacity;
    return Fit{capacity, Replay(trace, setup)};
  };
  const std::size_t max_capacity = GetMaxCapacity(setup);
  const std::size_t step = std::max(trace.peak_live_bytes / precision_divisor, kMinStepBytes);

  std::size_t failing_capacity = std::max<std::size_t>(trace.peak_live_bytes, 1) - 1;
  std::size_t margin = std::max(trace.peak_live_bytes / kInitialMarginDivisor, step);
  Fit fit = replay_at(std::min(failing_capacity + margin, max_capacity));
  while (fit.run_result.failure && fit.capacity < max_capacity) {
    failing_capacity = fit.capacity;
    margin *= 4;
    fit = replay_at(std::min(failing_capacity + margin, max_capacity));
  }
  while (!fit.run_result.failure && fit.capacity - failing_capacity > step) {
    const Fit middle = replay_at(failing_capacity + (fit.capacity - failing_capacity) / 2);
    if (middle.run_result.failure) {
      failing_capacity = middle.capacity;
    } else {
      fit = middle;
    }
  }
  return fit;
}

}  // namespace millpond::bench
