#include "allocator/streams/stream_timeline.h"

#include <algorithm>
#include <bit>

#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

bool IsComplete(const StreamTimeline::RecordedEvent* entry) {
  return CheckUnless(CUDA_ERROR_NOT_READY, Cuda().EventQuery(entry->event), "cuEventQuery");
}

}  // namespace

void StreamTimeline::DestroyEvents() {
  for (RecordedEvent& entry : events_) {
    if (entry.event != nullptr && IsCudaUsable()) Cuda().EventDestroy(entry.event);
    entry = {};
  }
  recorded_events_.clear();
  recorded_ = std::min(recorded_, completed_);
}

// Events are reused without querying them. A slot of level k is overwritten every 2^k records, so
// the remaining events are dense among recent positions and still reach far back, however far the
// host is ahead of the device.
StreamTimeline::RecordedEvent& StreamTimeline::GetNextSlot() {
  const std::uint64_t ordinal = record_count_ + 1;
  const unsigned level = std::min<unsigned>(std::countr_zero(ordinal), kLevelCount - 1);
  return events_[std::size_t{level} * kEventsPerLevel + (ordinal >> (level + 1)) % kEventsPerLevel];
}

CUevent StreamTimeline::GetNextEvent(const Context& context) {
  CUevent& event = GetNextSlot().event;
  if (event == nullptr) [[unlikely]] {
    const DriverScope scope(context);
    CUevent created = nullptr;
    Check(Cuda().EventCreate(&created, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    event = created;
  }
  return event;
}

void StreamTimeline::CommitEvent(WaitCost wait_cost) {
  RecordedEvent& entry = GetNextSlot();
  entry.sequence = recorded_ = AdvanceSequence();
  entry.wait_cost = wait_cost;
  ++record_count_;
  // Most slots are reused soon, so the search starts at the newest event.
  const auto reused = std::find(recorded_events_.rbegin(), recorded_events_.rend(), &entry);
  if (reused == recorded_events_.rend()) return recorded_events_.push_back(&entry);
  *std::shift_left(reused.base() - 1, recorded_events_.end(), 1) = &entry;
}

const StreamTimeline::RecordedEvent* StreamTimeline::FindCoveringEvent(
    SequenceNumber sequence) const {
  const auto* found =
      std::ranges::lower_bound(recorded_events_, sequence, {}, &RecordedEvent::sequence);
  return found != recorded_events_.end() ? *found : nullptr;
}

void StreamTimeline::Poll() {
  if (HasCompleted(recorded_)) return;
  const auto* first =
      std::ranges::upper_bound(recorded_events_, completed_, {}, &RecordedEvent::sequence);
  // Frequent polls usually find no progress, and rare ones find everything complete.
  const auto* last = recorded_events_.cend() - 1;
  if (!IsComplete(*first)) return;
  const auto* end = first == last || IsComplete(*last)
                        ? last + 1
                        : std::partition_point(first + 1, last, IsComplete);
  MarkCompleted((*(end - 1))->sequence);
  recorded_events_.erase(recorded_events_.begin(), end);
}

}  // namespace millpond::internal
