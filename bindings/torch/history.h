#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common.h"
#include "python_stack.h"

namespace millpond::torch {

// PyTorch's memory history and trace trackers, for all devices.
class History {
 public:
  // Per-thread labels that are copied into each trace entry.
  struct ThreadLabels {
    std::vector<std::string> compile_contexts;
    std::string metadata;
  };
  static ThreadLabels& thread_labels();

  struct TraceEvent {
    TraceEntry::Action action;
    DeviceIndex device = 0;
    std::size_t address = 0;
    std::size_t bytes = 0;
    cudaStream_t stream = nullptr;
    MempoolId_t pool = kNoPool;
  };

  bool is_enabled() const { return is_enabled_; }
  // Whether history is enabled or a tracker is attached.
  bool is_tracing() const { return is_tracing_.load(std::memory_order_relaxed); }

  void Configure(bool is_enabled, caching::CreateContextFn gather, std::size_t max_entry_count,
                 caching::RecordContext context_level, bool should_clear,
                 const std::vector<std::string>& skipped_actions);
  void AddTracker(caching::AllocatorTraceTracker tracker);

  // Returns the caller's stack, or null if `level` is not being recorded. Can take the GIL, so the
  // caller must hold no allocator lock.
  Context GatherContext(caching::RecordContext level) const;

  TraceEntry MakeEntry(const TraceEvent& event, const Context& context = nullptr) const;
  void Record(const TraceEntry& entry, bool should_notify_trackers = true);
  void Annotate(const std::vector<std::pair<std::string, std::string>>& metadata);

  // Stacks of allocated blocks. StoreContext and FormatStack can take the GIL.
  void StoreContext(const void* pointer, const Context& context);
  Context Find(const void* pointer);
  Context RemoveContext(const void* pointer);
  std::string FormatStack(const void* pointer);

  // Timestamps are in microseconds since the Unix epoch, as PyTorch's viewer expects.
  std::vector<TraceEntry> ListEntries(DeviceIndex device);
  std::vector<c10::CachingDeviceAllocator::AnnotationEntry> ListAnnotations();

 private:
  struct BlockStacks {
    Context context;
    PythonStack python;
  };

  template <typename Item>
  void Append(std::deque<Item>& items, const Item& item);
  template <typename Item>
  std::vector<Item> ConvertTimestamps(const std::deque<Item>& items);

  std::atomic<bool> is_enabled_ = false;
  std::atomic<bool> is_tracing_ = false;
  std::atomic<caching::CreateContextFn> gather_ = nullptr;
  std::atomic<caching::RecordContext> context_level_ = caching::RecordContext::NEVER;
  std::recursive_mutex mutex_;  // Trackers run under it, and may allocate.
  std::size_t max_entry_count_ = 1;
  std::set<TraceEntry::Action> skipped_actions_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, std::deque<TraceEntry>> entries_;
  std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
  std::unordered_map<const void*, BlockStacks> contexts_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace millpond::torch
