#include "bindings/cli/fit/batch_search.h"

#include <algorithm>

namespace millpond::cli {
namespace {

// The peaks of small batches predict little, and a far too large batch may exhaust host memory.
constexpr std::int64_t kMaxBatchGrowthFactor = 8;

struct CompletedBatch {
  std::int64_t batch = 0;
  std::size_t peak_bytes = 0;
};

// Where the line through two completed batches reaches the capacity, or else `max_batch`.
std::int64_t ExtrapolateBatch(CompletedBatch lower, CompletedBatch upper,
                              const BatchSearch& search) {
  if (upper.peak_bytes <= lower.peak_bytes) return search.max_batch;
  const double batches_per_byte = static_cast<double>(upper.batch - lower.batch) /
                                  static_cast<double>(upper.peak_bytes - lower.peak_bytes);
  const double free_bytes =
      static_cast<double>(search.capacity_bytes) - static_cast<double>(upper.peak_bytes);
  return upper.batch + static_cast<std::int64_t>(std::min(batches_per_byte * free_bytes,
                                                          static_cast<double>(search.max_batch)));
}

}  // namespace

// Each run takes seconds, so it follows the extrapolation. The minimum distance from the known
// bounds doubles with each run, so a wrong extrapolation ends in bisection.
std::optional<std::int64_t> FindLargestBatch(const BatchSearch& search) {
  const std::optional<std::size_t> first_peak = search.run_batch(search.min_batch);
  if (!first_peak) return std::nullopt;
  const CompletedBatch first{search.min_batch, *first_peak};
  CompletedBatch largest = first;
  std::int64_t failed_batch = search.max_batch + 1;
  for (std::int64_t distance = 1; failed_batch - largest.batch > 1;) {
    const std::int64_t max_next_batch = largest.batch * kMaxBatchGrowthFactor;
    const std::int64_t estimate =
        std::min(ExtrapolateBatch(first, largest, search), max_next_batch);
    distance = std::min(distance, (failed_batch - largest.batch) / 2);
    const std::int64_t batch = std::min(
        std::clamp(estimate, largest.batch + distance, failed_batch - distance), max_next_batch);
    if (batch != max_next_batch) distance *= 2;
    if (const std::optional<std::size_t> peak_bytes = search.run_batch(batch)) {
      largest = {batch, *peak_bytes};
    } else {
      failed_batch = batch;
    }
  }
  return largest.batch;
}

}  // namespace millpond::cli
