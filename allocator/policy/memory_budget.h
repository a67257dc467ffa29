#pragma once

#include <cstddef>
#include <optional>

#include "millpond/options.h"

namespace millpond::internal {

// The bounds on the whole process, on each device.
struct QuotaOptions {
  std::optional<std::size_t> limit = std::nullopt;  // Excludes the CUDA context.
  double fraction = 1.0;

  bool is_set() const { return limit || fraction < 1.0; }
};

struct BudgetInputs {
  bool is_host = false;
  std::size_t device_total_bytes = 0;
  std::size_t device_free_bytes = 0;
  std::size_t pool_bytes = 0;       // Reserved by this pool.
  std::size_t all_pools_bytes = 0;  // Reserved by all of the process's pools on the device.
  std::optional<std::size_t> process_bytes = std::nullopt;  // As NVML reports them.
  QuotaOptions quota{};
  std::size_t context_bytes = 0;  // The part of `process_bytes` that `quota.limit` excludes.
};

// How far a pool may grow, given the device's free memory, the pool's options and the quota.
struct MemoryBudget {
  static MemoryBudget Compute(const BudgetInputs& inputs, const Options& options);

  std::size_t limit_bytes = 0;
  std::size_t fraction_bytes = 0;
  std::size_t max_reserved_bytes = 0;  // Under `limit`, `fraction` and the quota.
  std::size_t headroom_bytes = 0;
  std::size_t used_headroom_bytes = 0;
  std::size_t device_free_bytes = 0;
  std::optional<std::size_t> outside_pools_bytes = std::nullopt;  // The context and libraries.
  std::optional<std::size_t> quota_bytes = std::nullopt;
  std::size_t quota_used_bytes = 0;

  std::size_t available_under_limit = 0;
  std::size_t available_under_fraction = 0;
  std::size_t available_under_quota = 0;
  std::size_t available_to_process = 0;  // For a library that allocates from the driver.
  std::size_t available_to_pool = 0;
  std::size_t available_without_headroom = 0;
};

}  // namespace millpond::internal
