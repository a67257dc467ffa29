#include "allocator/libraries/plan_cache.h"

namespace millpond::internal {

PlanList::~PlanList() {
  ranked.clear();
  planner.reset();
  for (Handle* handle : builder_handles) --handle->plan_list_count;
}

std::shared_ptr<PlanList> PlanCache::GetOrInsert(const Problem& problem, const Capture& capture) {
  Entries evicted;  // Destroyed after the lock is released.
  const MutexLock lock(mutex_);
  if (const auto found = index_.find(problem); found != index_.end()) {
    entries_.splice(entries_.begin(), entries_, found->second);
  } else {
    problem.shape.input_bytes();  // Throws if the shape is invalid.
    entries_.push_front({problem, std::make_shared<PlanList>()});
    index_[problem] = entries_.begin();
  }
  std::shared_ptr<PlanList> plans = entries_.front().plans;
  entries_.front().graphs.Add(capture);
  // Evicts only outside a capture, which unloading a plan's kernels could invalidate.
  for (auto cursor = entries_.end();
       !capture && cursor != entries_.begin() && entries_.size() > options_.cached_shapes;) {
    const auto oldest = std::prev(cursor);
    if (oldest->graphs.AreUnreferenced()) {
      index_.erase(oldest->problem);
      evicted.splice(evicted.end(), entries_, oldest);
    } else {
      cursor = oldest;
    }
  }
  return plans;
}

ConvStatistics PlanCache::ReadStatistics() {
  const MutexLock lock(mutex_);
  return {counters_.calls,       counters_.fallbacks,    counters_.capped,
          counters_.plans_built, counters_.shapes_tuned, entries_.size()};
}

}  // namespace millpond::internal
