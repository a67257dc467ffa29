#include "allocator/policy/memory_budget.h"

#include <algorithm>
#include <limits>

#include "allocator/base/arithmetic.h"
#include "allocator/policy/tuning.h"

namespace millpond::internal {

namespace {

constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

std::size_t GetFractionBytes(double fraction, std::size_t total_bytes) {
  return fraction < 1.0 ? static_cast<std::size_t>(fraction * static_cast<double>(total_bytes))
                        : kUnlimited;
}

// Selects the one of `quota.limit` and `quota.fraction` that the process reaches first.
void SetQuota(MemoryBudget& budget, const BudgetInputs& inputs, std::size_t outside_pools_bytes) {
  const QuotaOptions& quota = inputs.quota;
  if (!quota.is_set()) return;
  const std::size_t fraction_bytes = GetFractionBytes(quota.fraction, inputs.device_total_bytes);
  const std::size_t context_bytes = std::min(inputs.context_bytes, outside_pools_bytes);
  const bool is_limit_lower = quota.limit && *quota.limit + context_bytes <= fraction_bytes;
  budget.quota_bytes = is_limit_lower ? *quota.limit : fraction_bytes;
  budget.quota_used_bytes =
      inputs.all_pools_bytes + outside_pools_bytes - (is_limit_lower ? context_bytes : 0);
}

}  // namespace

MemoryBudget MemoryBudget::Compute(const BudgetInputs& inputs, const Options& options) {
  const std::size_t total = inputs.device_total_bytes;
  MemoryBudget budget;
  // Under WDDM the driver spills to host memory instead of failing, so its figure is not enough.
  budget.device_free_bytes =
      std::min(inputs.device_free_bytes, SaturatingSubtract(total, inputs.all_pools_bytes));
  // A figure below the pools' bytes belongs to a process with the same id in another namespace.
  if (inputs.process_bytes && *inputs.process_bytes >= inputs.all_pools_bytes) {
    budget.outside_pools_bytes = *inputs.process_bytes - inputs.all_pools_bytes;
  }
  const std::size_t process_bytes = inputs.all_pools_bytes + budget.outside_pools_bytes.value_or(0);

  budget.limit_bytes = options.limit.value_or(inputs.is_host ? total / 2 : kUnlimited);
  budget.fraction_bytes = GetFractionBytes(options.fraction, total);
  SetQuota(budget, inputs, budget.outside_pools_bytes.value_or(0));
  const std::size_t quota_bytes = budget.quota_bytes.value_or(kUnlimited);
  budget.max_reserved_bytes =
      std::min({budget.limit_bytes,
                SaturatingSubtract(budget.fraction_bytes, process_bytes - inputs.pool_bytes),
                SaturatingSubtract(
                    quota_bytes, SaturatingSubtract(budget.quota_used_bytes, inputs.pool_bytes))});
  budget.headroom_bytes =
      options.headroom.value_or(std::min(total / kHeadroomDivisor, kMaxHeadroomBytes));
  budget.used_headroom_bytes = SaturatingSubtract(budget.headroom_bytes, budget.device_free_bytes);

  budget.available_under_limit = SaturatingSubtract(budget.limit_bytes, inputs.pool_bytes);
  budget.available_under_fraction = SaturatingSubtract(budget.fraction_bytes, process_bytes);
  budget.available_under_quota = SaturatingSubtract(quota_bytes, budget.quota_used_bytes);
  budget.available_to_process = std::min(
      {budget.device_free_bytes, budget.available_under_fraction, budget.available_under_quota});
  budget.available_to_pool = std::min(budget.available_to_process, budget.available_under_limit);
  budget.available_without_headroom =
      std::min(budget.available_to_pool,
               SaturatingSubtract(budget.device_free_bytes, budget.headroom_bytes));
  return budget;
}

}  // namespace millpond::internal
