#include "bench/generated/capacity_loss.h"

#include <algorithm>
#include <utility>

#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kAllowanceBytes = 64 * kMiB;
constexpr std::size_t kFitPrecisionDivisor = 500;

// Changes the blocks in a random interval of allocation order, size range and stride.
void Mutate(Load& load, Random& random) {
  const std::size_t first = random.DrawIndex(load.size());
  const std::size_t end = std::min(first + random.DrawSize(8, 2 * load.size()), load.size());
  const std::size_t stride = random.DrawSize(1, 16);
  const std::size_t size_ratio = random.DrawSize(2, 64);
  const std::size_t typical_bytes = load[first].bytes;
  const double factor = random.DrawLogUniform(0.25, 4);
  const double free_time = load[end - 1].allocation_time;
  const std::size_t kind = random.DrawIndex(4);
  for (std::size_t i = first; i < end; i += stride) {
    LoadBlock& block = load[i];
    if (block.bytes > typical_bytes * size_ratio || block.bytes * size_ratio < typical_bytes) {
      continue;
    }
    if (kind == 0) {
      block.bytes = std::clamp(static_cast<std::size_t>(static_cast<double>(block.bytes) * factor),
                               std::size_t{1}, 16 * kGiB);
    } else if (kind == 1) {
      block.free_time = block.allocation_time + (block.free_time - block.allocation_time) * factor;
    } else if (kind == 2) {
      block.free_time = free_time;
    } else {
      block.free_time = kNeverFreed;
    }
  }
}

// Without the allowance, the search would only shrink the load.
double ScoreLoad(const Load& load) {
  CapacityLoss loss = MeasureCapacityLoss(ConvertToTrace(load));
  loss.baseline_bytes += kAllowanceBytes;
  return loss.ratio();
}

}  // namespace

Setup MakeUncheckedSetup(std::string allocator_name) {
  return {.allocator = {std::move(allocator_name)},
          .emulation = {.capacity = 1024 * kGiB, .checks = false}};
}

double CapacityLoss::ratio() const {
  return static_cast<double>(millpond_bytes) / static_cast<double>(baseline_bytes);
}

bool CapacityLoss::IsWithin(double max_ratio) const {
  return static_cast<double>(millpond_bytes) <=
         max_ratio * static_cast<double>(baseline_bytes) + kAllowanceBytes;
}

CapacityLoss MeasureCapacityLoss(const Trace& trace) {
  // cuda-malloc has no cache, so its peak is its smallest device.
  CapacityLoss loss{FindFit(trace, MakeUncheckedSetup("millpond"), kFitPrecisionDivisor).capacity,
                    Replay(trace, MakeUncheckedSetup("cuda-malloc")).peak_held_bytes};
  static const bool has_torch = IsAvailable("torch");
  Setup torch = MakeUncheckedSetup("torch");
  torch.capacity = loss.baseline_bytes;
  if (has_torch && !Replay(trace, torch).failure) {
    loss.baseline_bytes =
        std::min(loss.baseline_bytes, FindFit(trace, torch, kFitPrecisionDivisor).capacity);
  }
  return loss;
}

Load MaximizeCapacityLoss(Load load, Random& random, int step_count) {
  double score = ScoreLoad(load);
  for (int step = 0; step < step_count; ++step) {
    Load mutated = load;
    Mutate(mutated, random);
    if (const double mutated_score = ScoreLoad(mutated); mutated_score >= score) {
      score = mutated_score;
      load = std::move(mutated);
    }
  }
  return load;
}

}  // namespace millpond::bench
