#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace millpond::cli {

struct BatchSearch {
  std::int64_t min_batch = 0;
  std::int64_t max_batch = 0;
  std::size_t capacity_bytes = 0;
  // Returns the peak of device memory, or nothing if the job fails at this batch.
  std::function<std::optional<std::size_t>(std::int64_t batch)> run_batch;
};

// Returns a batch that has completed, and is `max_batch` or precedes one that has failed. Returns
// nothing if `min_batch` fails.
std::optional<std::int64_t> FindLargestBatch(const BatchSearch& search);

}  // namespace millpond::cli
