#pragma once

#include <array>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "allocator/driver/context.h"
#include "allocator/heap/free_block_snapshot.h"

namespace millpond::internal {

// The progress of one stream's work. A free takes a sequence number, which costs one store. An
// event recorded on the stream covers every sequence number issued before it.
class StreamTimeline {
 public:
  struct RecordedEvent {
    CUevent event = nullptr;
    SequenceNumber sequence = 0;
    WaitCost wait_cost = kUnreachable;
  };

  StreamTimeline() = default;
  StreamTimeline(const StreamTimeline&) = delete;
  StreamTimeline& operator=(const StreamTimeline&) = delete;
  ~StreamTimeline() { DestroyEvents(); }

  void DestroyEvents();

  // The result stands for all work enqueued on the stream so far.
  SequenceNumber IssueSequence() { return issued_ = current_; }

  bool HasCompleted(SequenceNumber sequence) const { return sequence <= completed_; }
  bool IsIdle() const { return HasCompleted(issued_); }
  SequenceNumber latest_awaitable_sequence() const { return std::min(issued_, recorded_); }
  bool NeedsEvent() const { return !IsIdle() && issued_ > recorded_; }

  // Returns the event to record next. Call CommitEvent once that has succeeded.
  CUevent GetNextEvent(const Context& context);
  void CommitEvent(WaitCost wait_cost);

  // Returns the oldest event that covers an incomplete `sequence`, or null.
  const RecordedEvent* FindCoveringEvent(SequenceNumber sequence) const;
  const RecordedEvent* FindOldestIncompleteEvent() const {
    return FindCoveringEvent(completed_ + 1);
  }

  // Queries the recorded events. Requires a DriverScope.
  void Poll();

  // For other evidence of completion: call AdvanceSequence before the query or wait, and pass its
  // result to MarkCompleted afterwards.
  SequenceNumber AdvanceSequence() { return current_++; }
  void MarkCompleted(SequenceNumber sequence) { completed_ = std::max(completed_, sequence); }

  // Whether the work that all streams of the context had enqueued at `sequence` has completed.
  bool IsContextCompleted(SequenceNumber sequence) const { return sequence <= context_completed_; }
  bool IsContextIdle() const { return IsContextCompleted(issued_); }
  bool NeedsContextEvent() const { return issued_ > context_recorded_; }
  void SetContextEventSequence(SequenceNumber sequence) { context_recorded_ = sequence; }
  void MarkContextCompleted(SequenceNumber sequence) {
    context_completed_ = std::max(context_completed_, sequence);
  }

 private:
  static constexpr unsigned kLevelCount = 12;
  static constexpr unsigned kEventsPerLevel = 4;
  static constexpr std::size_t kEventCount = std::size_t{kLevelCount} * kEventsPerLevel;

  RecordedEvent& GetNextSlot();

  SequenceNumber current_ = 1;
  SequenceNumber issued_ = 0;
  SequenceNumber recorded_ = 0;
  SequenceNumber completed_ = 0;
  SequenceNumber context_recorded_ = 0;
  SequenceNumber context_completed_ = 0;
  std::uint64_t record_count_ = 0;
  std::array<RecordedEvent, kEventCount> events_{};
  // Oldest first. It includes every incomplete event.
  absl::InlinedVector<const RecordedEvent*, kEventCount> recorded_events_;
};

}  // namespace millpond::internal
