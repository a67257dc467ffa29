// How much larger a device Millpond needs than the allocator that it replaces.
#pragma once

#include <cstddef>
#include <functional>

#include "bench/generated/load.h"
#include "bench/replay/replay.h"

namespace millpond::bench {

// An emulated device that is never full, with the race detector off for speed.
Setup MakeUncheckedSetup(std::string allocator_name);

struct CapacityLoss {
  double ratio() const;
  // Whether Millpond needs at most `max_ratio` times the baseline's device plus 64 MiB.
  bool IsWithin(double max_ratio) const;

  std::size_t millpond_bytes = 0;
  std::size_t baseline_bytes = 0;  // The better of cuda-malloc and PyTorch's default allocator.
};
CapacityLoss MeasureCapacityLoss(const Trace& trace);

// Mutates `load` `step_count` times, keeps each mutation that does not lower the loss, and returns
// the result.
Load MaximizeCapacityLoss(Load load, Random& random, int step_count);

}  // namespace millpond::bench
