#include "bench/emulator/scheduler.h"

#include <algorithm>
#include <utility>

namespace millpond::emulator {
namespace {

// Queues advance on every poll, and after this many enqueues to bound their length.
constexpr std::uint64_t kAdvanceInterval = 256;

}  // namespace

Scheduler::Scheduler(const Config& config, const std::atomic<std::uint64_t>& clock)
    : config_(config), clock_(clock), random_(config.seed.value_or(0)), queues_(1) {}

QueueId Scheduler::AddQueue() {
  queues_.emplace_back();
  return queues_.size() - 1;
}

QueuePosition Scheduler::Enqueue(QueueId id, Work work) {
  Queue& queue = queues_[id];
  const std::uint64_t lag = config_.seed ? random_() % (2 * config_.lag + 1) : config_.lag;
  ++queue.enqueued_count;
  queue.pending.push_back({std::move(work), clock_ + lag, GetTail(id)});
  active_queues_.insert(id);
  if (queue.enqueued_count % kAdvanceInterval == 0) AdvanceQueues();
  return {id, queue.enqueued_count};
}

void Scheduler::AddDependency(QueueId id, const SyncPoint& sync_point) {
  if (HappensBefore(sync_point.position, id) && sync_point.dependencies->empty()) return;
  VectorClock dependencies = *queues_[id].dependencies;
  const auto add = [&](QueueId other, std::uint64_t count) {
    if (other != id) dependencies[other] = std::max(dependencies[other], count);
  };
  add(sync_point.position.queue, sync_point.position.count);
  for (const auto& [other, count] : *sync_point.dependencies) add(other, count);
  std::erase_if(dependencies, [this](const auto& entry) {
    return IsObservedByHost({entry.first, entry.second});
  });
  queues_[id].dependencies = std::make_shared<VectorClock>(std::move(dependencies));
}

SyncPoint Scheduler::GetTail(QueueId id) const {
  return {{id, queues_[id].enqueued_count}, queues_[id].dependencies};
}

bool Scheduler::HappensBefore(QueuePosition position, QueueId id) const {
  if (position.queue == id || IsObservedByHost(position)) return true;
  const VectorClock& dependencies = *queues_[id].dependencies;
  const auto entry = dependencies.find(position.queue);
  return entry != dependencies.end() && entry->second >= position.count;
}

bool Scheduler::IsComplete(const VectorClock& dependencies) const {
  return std::ranges::all_of(dependencies, [this](const auto& entry) {
    return queues_[entry.first].completed_count >= entry.second;
  });
}

bool Scheduler::AdvanceQueue(Queue& queue) {
  bool advanced = false;
  while (!queue.pending.empty() && IsComplete(*queue.pending.front().sync_point.dependencies)) {
    const PendingWork& next = queue.pending.front();
    if (next.start_signal != 0 && set_signals_.insert(next.start_signal).second) advanced = true;
    if ((next.wait_signal != 0 && !set_signals_.contains(next.wait_signal)) ||
        (next.completion_tick > clock_ && queue.completed_count >= queue.forced_count) ||
        (next.can_complete && !next.can_complete())) {
      break;
    }
    if (next.retained_object != nullptr) AdvanceCounters(next.sync_point, &Queue::observed_count);
    queue.pending.pop_front();
    ++queue.completed_count;
    advanced = true;
  }
  return advanced;
}

void Scheduler::AdvanceQueues() {
  for (bool advanced = true; advanced;) {
    advanced = false;
    for (const QueueId id : active_queues_) advanced = AdvanceQueue(queues_[id]) || advanced;
  }
  std::erase_if(active_queues_, [this](QueueId id) { return queues_[id].pending.empty(); });
}

void Scheduler::AdvanceCounters(const SyncPoint& sync_point, std::uint64_t Queue::*counter) {
  const auto advance = [&](QueueId id, std::uint64_t count) {
    queues_[id].*counter = std::max(queues_[id].*counter, count);
  };
  advance(sync_point.position.queue, sync_point.position.count);
  for (const auto& [id, count] : *sync_point.dependencies) advance(id, count);
}

bool Scheduler::Poll(const SyncPoint& sync_point) {
  const auto is_complete = [&] {
    return queues_[sync_point.position.queue].completed_count >= sync_point.position.count &&
           IsComplete(*sync_point.dependencies);
  };
  if (!is_complete()) AdvanceQueues();
  if (!is_complete()) return false;
  AdvanceCounters(sync_point, &Queue::observed_count);
  return true;
}

bool Scheduler::CompleteAndPoll(const SyncPoint& sync_point) {
  AdvanceCounters(sync_point, &Queue::forced_count);
  if (Poll(sync_point)) return true;
  // The work waits for a signal, which work on any other queue may set.
  for (const QueueId id : active_queues_) queues_[id].forced_count = queues_[id].enqueued_count;
  return Poll(sync_point);
}

}  // namespace millpond::emulator
