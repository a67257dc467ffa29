#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "allocator/base/mutex.h"
#include "allocator/libraries/handle_pool.h"
#include "allocator/libraries/planner.h"

namespace millpond::internal {

// The plans of one Problem. They are built lazily, because building one is slow.
struct PlanList {
  PlanList() = default;
  PlanList(const PlanList&) = delete;
  PlanList& operator=(const PlanList&) = delete;
  ~PlanList();

  // Also held while a plan runs, because cuDNN plans are not thread-safe. Never held across an
  // allocation.
  Mutex mutex;
  std::unique_ptr<Planner> planner ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<Plan>> ranked ABSL_GUARDED_BY(mutex);  // Fastest first.
  std::vector<Handle*> builder_handles ABSL_GUARDED_BY(mutex);
  std::atomic<bool> is_tuned = false;
};

// An LRU cache from Problem to PlanList. Thread-safe.
class PlanCache {
 public:
  struct Counters {
    std::atomic<std::uint64_t> calls = 0;
    std::atomic<std::uint64_t> fallbacks = 0;
    std::atomic<std::uint64_t> capped = 0;
    std::atomic<std::uint64_t> plans_built = 0;
    std::atomic<std::uint64_t> shapes_tuned = 0;
  };

  PlanCache(HandlePool& handles, const ConvOptions& options)
      : handles_(handles), options_(options) {}

  // Returns the entry for `problem`, inserting it if needed. An entry that a live graph has
  // captured is never evicted, even above ConvOptions::cached_shapes.
  std::shared_ptr<PlanList> GetOrInsert(const Problem& problem, const Capture& capture);

  HandlePool& handles() { return handles_; }
  const ConvOptions& options() const { return options_; }
  Counters& counters() { return counters_; }
  ConvStatistics ReadStatistics();

 private:
  struct Entry {
    Problem problem;
    std::shared_ptr<PlanList> plans;
    GraphUsers graphs{};
  };
  using Entries = std::list<Entry>;

  HandlePool& handles_;
  ConvOptions options_;
  Counters counters_;
  Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Most recently used first.
  std::map<Problem, Entries::iterator> index_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace millpond::internal
