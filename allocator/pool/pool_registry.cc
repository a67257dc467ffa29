#include "allocator/pool/pool_registry.h"

#include <algorithm>
#include <map>
#include <utility>

#include "allocator/base/mutex.h"
#include "allocator/platform/process.h"

namespace millpond {
namespace {

using SummaryMap = std::map<std::pair<int, Memory>, UsageSummary>;

struct PoolRegistry {
  internal::Mutex mutex;  // Acquired before a pool's locks.
  std::map<const Pool*, Memory> pools ABSL_GUARDED_BY(mutex);
  SummaryMap destroyed_pool_usage ABSL_GUARDED_BY(mutex);
};

PoolRegistry& GetPoolRegistry() {
  static auto& registry = *new PoolRegistry;
  return registry;
}

void AddPoolUsage(const Pool& pool, Memory memory, SummaryMap& summaries) {
  const Statistics statistics = pool.statistics();
  if (statistics.allocations == 0 && statistics.failures == 0) return;
  UsageSummary& summary = summaries[{pool.device().ordinal(), memory}];
  summary.device = pool.device();
  summary.memory = memory;
  ++summary.pool_count;
  summary.allocations += statistics.allocations;
  summary.failures += statistics.failures;
  summary.peak_live_bytes = std::max(summary.peak_live_bytes, statistics.peak_live_bytes);
  summary.peak_held_bytes = std::max(summary.peak_held_bytes, statistics.peak_held_bytes);
  for (const ClientUsage& usage : pool.clients()) {
    const auto found = std::ranges::find(summary.clients, usage.client, &ClientUsage::client);
    ClientUsage& total = found != summary.clients.end() ? *found : summary.clients.emplace_back();
    total.client = usage.client;
    total.live_bytes += usage.live_bytes;
    total.peak_live_bytes = std::max(total.peak_live_bytes, usage.peak_live_bytes);
    total.allocations += usage.allocations;
  }
}

}  // namespace

void internal::RegisterPool(const Pool& pool, Memory memory) {
  PoolRegistry& registry = GetPoolRegistry();
  const internal::MutexLock lock(registry.mutex);
  registry.pools.emplace(&pool, memory);
}

void internal::UnregisterPool(const Pool& pool) {
  if (process_state == ProcessState::kForkedChild) return;
  PoolRegistry& registry = GetPoolRegistry();
  const internal::MutexLock lock(registry.mutex);
  AddPoolUsage(pool, registry.pools.extract(&pool).mapped(), registry.destroyed_pool_usage);
  for (auto& [key, summary] : registry.destroyed_pool_usage) {
    for (ClientUsage& usage : summary.clients) usage.live_bytes = 0;
  }
}

std::vector<UsageSummary> SummarizeUsage() {
  if (internal::process_state == internal::ProcessState::kForkedChild) internal::ThrowUnusable();
  PoolRegistry& registry = GetPoolRegistry();
  const internal::MutexLock lock(registry.mutex);
  SummaryMap summaries = registry.destroyed_pool_usage;
  for (const auto& [pool, memory] : registry.pools) AddPoolUsage(*pool, memory, summaries);
  std::vector<UsageSummary> result;
  for (auto& [key, summary] : summaries) result.push_back(std::move(summary));
  return result;
}

}  // namespace millpond
