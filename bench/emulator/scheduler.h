#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "bench/emulator/emulator.h"

namespace millpond::emulator {

// Identifies a stream's work queue. Unlike stream handles, ids are never reused. Queue 0 is always
// empty.
using QueueId = std::size_t;

// The position after the first `count` work items of `queue`.
struct QueuePosition {
  QueueId queue = 0;
  std::uint64_t count = 0;
};

// For each queue, the number of its work items that happen before.
using VectorClock = std::map<QueueId, std::uint64_t>;
// A queue position and the work on other queues that happens before it.
struct SyncPoint {
  QueuePosition position;
  std::shared_ptr<const VectorClock> dependencies;
};

// Tracks when work completes, and the happens-before order. Completion alone creates no order: the
// host must first observe it with a query or a synchronization.
class Scheduler {
 public:
  struct Work {
    std::uint64_t start_signal = 0;
    std::uint64_t wait_signal = 0;
    // Released when the work completes. The host can observe the release.
    std::shared_ptr<const void> retained_object;
    std::function<bool()> can_complete = nullptr;
  };

  Scheduler(const Config& config, const std::atomic<std::uint64_t>& clock);

  QueueId AddQueue();
  QueuePosition Enqueue(QueueId id, Work work);
  // Orders all later work on queue `id` after `sync_point`.
  void AddDependency(QueueId id, const SyncPoint& sync_point);
  SyncPoint GetTail(QueueId id) const;
  void SetSignal(std::uint64_t signal) { set_signals_.insert(signal); }

  // Returns whether `sync_point` has completed, and if so marks it as observed by the host.
  bool Poll(const SyncPoint& sync_point);
  // Like Poll, but first completes the work that `sync_point` depends on, ignoring the lag.
  bool CompleteAndPoll(const SyncPoint& sync_point);
  void AdvanceQueues();

  bool IsObservedByHost(QueuePosition position) const {
    return queues_[position.queue].observed_count >= position.count;
  }
  // Returns whether `position` happens before the next work on queue `id`.
  bool HappensBefore(QueuePosition position, QueueId id) const;

 private:
  struct PendingWork : Work {
    std::uint64_t completion_tick = 0;
    SyncPoint sync_point;
  };
  struct Queue {
    std::deque<PendingWork> pending;
    std::shared_ptr<const VectorClock> dependencies = std::make_shared<VectorClock>();
    std::uint64_t enqueued_count = 0;
    std::uint64_t completed_count = 0;
    std::uint64_t observed_count = 0;
    std::uint64_t forced_count = 0;
  };

  bool IsComplete(const VectorClock& dependencies) const;
  bool AdvanceQueue(Queue& queue);
  void AdvanceCounters(const SyncPoint& sync_point, std::uint64_t Queue::*counter);

  const Config& config_;
  const std::atomic<std::uint64_t>& clock_;
  std::mt19937_64 random_;
  std::deque<Queue> queues_;
  std::set<QueueId> active_queues_;
  std::set<std::uint64_t> set_signals_;
};

}  // namespace millpond::emulator
