#include "allocator/diagnostics/event_dispatcher.h"

#include <utility>

namespace millpond::internal {

void EventDispatcher::CountListener(Detail detail, int change) {
  listener_count_ += change;
  if (detail == Detail::kEveryCall) per_call_listener_count_ += change;
}

CallbackList<Observer>::Id EventDispatcher::Add(Observer observer, Detail detail) {
  const auto id = observers_.Add([observer = std::move(observer), detail](const Event& event) {
    if (detail == Detail::kEveryCall || !event.stream) observer(event);
  });
  CountListener(detail, +1);
  return id;
}

void EventDispatcher::Remove(CallbackList<Observer>::Id id, Detail detail) {
  CountListener(detail, -1);
  observers_.Remove(id);
}

void EventDispatcher::Add(std::shared_ptr<TraceRecorder> recorder) {
  const MutexLock lock(mutex_);
  recorders_.push_back(std::move(recorder));
  CountListener(Detail::kEveryCall, +1);
}

void EventDispatcher::Remove(const std::shared_ptr<TraceRecorder>& recorder) {
  const MutexLock lock(mutex_);
  std::erase(recorders_, recorder);
  CountListener(Detail::kEveryCall, -1);
}

void EventDispatcher::Enqueue(Event event) {
  const MutexLock lock(mutex_);
  event.sequence = sequence_++;
  queued_.push_back(event);
  has_queued_ = true;
  for (const auto& recorder : recorders_) recorder->RecordEvent(event);
}

void EventDispatcher::DeliverQueued() noexcept {
  std::vector<Event> events;
  std::vector<std::shared_ptr<TraceRecorder>> recorders;
  {
    const MutexLock lock(mutex_);
    events.swap(queued_);
    has_queued_ = false;
    recorders = recorders_;
  }
  for (const auto& recorder : recorders) recorder->Flush();
  for (const Event& event : events) {
    for (CallbackList<Observer>::Id cursor = 0; observers_.CallNext(cursor, event);) {
    }
  }
}

}  // namespace millpond::internal
