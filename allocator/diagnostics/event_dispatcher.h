#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "allocator/base/callback_list.h"
#include "allocator/diagnostics/trace_recorder.h"
#include "millpond/pool.h"

namespace millpond::internal {

// Events are queued where they occur, under locks, and delivered to observers after those locks are
// released. Thread-safe.
class EventDispatcher {
 public:
  bool has_per_call_listeners() const { return per_call_listener_count_ > 0; }

  CallbackList<Observer>::Id Add(Observer observer, Detail detail);
  void Remove(CallbackList<Observer>::Id id, Detail detail);
  void Add(std::shared_ptr<TraceRecorder> recorder);
  void Remove(const std::shared_ptr<TraceRecorder>& recorder);

  void RecordEvent(Event event) {
    if (event.stream ? has_per_call_listeners() : listener_count_ > 0) Enqueue(event);
  }
  // Delivers when the result goes out of scope. Create it before acquiring a lock.
  [[nodiscard]] auto DeliverOnExit() {
    return absl::Cleanup([this] { DeliverEvents(); });
  }
  void DeliverEvents() noexcept {
    if (has_queued_) DeliverQueued();
  }

 private:
  void CountListener(Detail detail, int change);
  void Enqueue(Event event);
  void DeliverQueued() noexcept;

  std::atomic<int> listener_count_ = 0;
  std::atomic<int> per_call_listener_count_ = 0;
  std::atomic<bool> has_queued_ = false;
  CallbackList<Observer> observers_;
  Mutex mutex_;
  std::vector<std::shared_ptr<TraceRecorder>> recorders_ ABSL_GUARDED_BY(mutex_);
  std::vector<Event> queued_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace millpond::internal
