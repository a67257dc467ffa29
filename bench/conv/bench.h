#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "bench/conv/network.h"
#include "bench/replay/replay.h"
#include "millpond/convolutions.h"

namespace millpond::bench {

enum class ConvKind {
  kFixed,     // Training at max_resolution.
  kChanging,  // Training at a different resolution each step.
  kAutotune,  // As kChanging, and benchmarks the plans of each new shape.
  kServer,    // Inference on four streams, with random batch sizes and resolutions.
};
inline constexpr std::array<std::string_view, 4> kConvKindNames = {"fixed", "changing", "autotune",
                                                                   "server"};
inline constexpr int kMaxBatchSize = 1 << 16;
inline constexpr int kMaxResolution = 4096;

struct ConvWorkload {
  NetworkInfo network;
  ConvKind kind = ConvKind::kFixed;
  int batch = 1;
  // Multiples of kResolutionStep.
  int min_resolution = 128;
  int max_resolution = 288;
  std::optional<std::size_t> workspace_cap;
};

struct ConvRunResult {
  Trace trace;
  RunResult run_result;
  ConvStatistics convolutions;
};

ConvRunResult RunConv(const ConvWorkload& workload, const Setup& setup);

// Returns the mean step time of the second half, running only cuDNN and cuBLAS kernels.
double TimeStepMilliseconds(const ConvWorkload& workload, const Setup& setup);

// Bisects, starting from the result at workload.batch. Returns 0 if no batch size fits.
int FindLargestBatch(ConvWorkload workload, const Setup& setup, bool does_initial_batch_fit);

}  // namespace millpond::bench
