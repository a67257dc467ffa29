#pragma once

#include <deque>
#include <vector>

#include "allocator/driver/context.h"
#include "allocator/heap/block.h"

namespace millpond::internal {

// Events that cover the work of every stream in a context (cuCtxRecordEvent). Recording one
// invalidates any open capture. Requires a DriverScope.
class ContextEvents {
 public:
  ContextEvents() = default;
  ContextEvents(const ContextEvents&) = delete;
  ContextEvents& operator=(const ContextEvents&) = delete;
  ~ContextEvents() { DestroyEvents(); }

  void DestroyEvents();

  // False before CUDA 12.5.
  static bool AreSupported();

  void Record(const Context& context, std::vector<StreamPosition> covered);
  // Returns the positions covered by the events that have completed since the previous call.
  std::vector<StreamPosition> TakeCompleted();

 private:
  struct RecordedEvent {
    CUevent event = nullptr;
    std::vector<StreamPosition> covered;
  };

  std::deque<RecordedEvent> events_;  // Oldest first.
  std::vector<CUevent> unused_;
};

}  // namespace millpond::internal
