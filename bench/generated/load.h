// A workload as a set of block lifetimes, which is easier to generate and mutate than a trace.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "bench/trace/trace.h"

namespace millpond::bench {

inline constexpr double kNeverFreed = std::numeric_limits<double>::infinity();

struct LoadBlock {
  std::size_t bytes = 0;
  double allocation_time = 0;
  double free_time = kNeverFreed;
  std::uint16_t stream = 0;
};
using Load = std::vector<LoadBlock>;

// Orders the allocations and frees by time. A block is never freed before it is allocated.
Trace ConvertToTrace(const Load& load);

// The standard distributions differ between libraries. These give each seed one load everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  double DrawUniform(double low = 0, double high = 1) {
    return std::lerp(low, high, std::ldexp(static_cast<double>(engine_() >> 11), -53));
  }
  std::size_t DrawIndex(std::size_t count) { return engine_() % count; }
  bool DrawBernoulli(double probability) { return DrawUniform() < probability; }
  double DrawLogUniform(double low, double high) {
    return std::exp(DrawUniform(std::log(low), std::log(high)));
  }
  std::size_t DrawSize(std::size_t low, std::size_t high) {
    return static_cast<std::size_t>(
        DrawLogUniform(static_cast<double>(low), static_cast<double>(high)));
  }
  double DrawExponential(double mean) { return -mean * std::log1p(-DrawUniform()); }
  double DrawPareto(double minimum, double shape) {
    return minimum / std::pow(1 - DrawUniform(), 1 / shape);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace millpond::bench
