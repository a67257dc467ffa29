#include "history.h"

#include <c10/cuda/CUDAFunctions.h>

namespace millpond::torch {

History::ThreadLabels& History::thread_labels() {
  thread_local ThreadLabels thread_labels;
  return thread_labels;
}

void History::Configure(bool is_enabled, caching::CreateContextFn gather,
                        std::size_t max_entry_count, caching::RecordContext context_level,
                        bool should_clear, const std::vector<std::string>& skipped_actions) {
  TORCH_CHECK(context_level == caching::RecordContext::NEVER || gather != nullptr);
  const std::lock_guard lock(mutex_);
  skipped_actions_.clear();
  for (const std::string& name : skipped_actions) {
    skipped_actions_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
  }
  is_enabled_ = is_enabled;
  is_tracing_ = is_enabled || !trackers_.empty();
  gather_ = gather;
  context_level_ = is_enabled ? context_level : caching::RecordContext::NEVER;
  max_entry_count_ = std::max<std::size_t>(max_entry_count, 1);
  if (!is_enabled) contexts_.clear();
  if (!is_enabled || should_clear) {
    entries_.clear();
    annotations_.clear();
  }
}

void History::AddTracker(caching::AllocatorTraceTracker tracker) {
  const std::lock_guard lock(mutex_);
  trackers_.push_back(std::move(tracker));
  is_tracing_ = true;
}

Context History::GatherContext(caching::RecordContext level) const {
  const caching::CreateContextFn gather = gather_;
  return context_level_ >= level && gather != nullptr ? gather() : nullptr;
}

TraceEntry History::MakeEntry(const TraceEvent& event, const Context& context) const {
  const ThreadLabels& labels = thread_labels();
  return {event.action,
          event.device,
          event.address,
          event.bytes,
          event.stream,
          event.pool,
          c10::getApproximateTime(),
          context_level_ >= caching::RecordContext::ALLOC ? context : nullptr,
          labels.compile_contexts.empty() ? "N/A" : labels.compile_contexts.back(),
          labels.metadata};
}

template <typename Item>
void History::Append(std::deque<Item>& items, const Item& item) {
  items.push_back(item);
  while (items.size() > max_entry_count_) items.pop_front();
}

void History::Record(const TraceEntry& entry, bool should_notify_trackers) {
  const std::lock_guard lock(mutex_);
  if (should_notify_trackers) {
    for (const auto& tracker : trackers_) tracker(entry);
  }
  if (is_enabled_ && !skipped_actions_.contains(entry.action_))
    Append(entries_[entry.device_], entry);
}

void History::Annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (!is_enabled_) return;
  c10::CachingDeviceAllocator::AnnotationEntry entry(c10::cuda::current_device(),
                                                     c10::getApproximateTime());
  for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
  const std::lock_guard lock(mutex_);
  Append(annotations_, entry);
}

void History::StoreContext(const void* pointer, const Context& context) {
  if (context == nullptr) return;
  BlockStacks stacks{context, PythonStack::Capture()};
  const std::lock_guard lock(mutex_);
  if (is_enabled_) contexts_[pointer] = std::move(stacks);
}

Context History::Find(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto found = contexts_.find(pointer);
  return found != contexts_.end() ? found->second.context : nullptr;
}

Context History::RemoveContext(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const auto node = contexts_.extract(pointer);
  return node ? node.mapped().context : nullptr;
}

std::string History::FormatStack(const void* pointer) {
  std::unique_lock lock(mutex_);
  const auto found = contexts_.find(pointer);
  const PythonStack stack = found != contexts_.end() ? found->second.python : PythonStack();
  lock.unlock();
  return stack.Format();
}

template <typename Item>
std::vector<Item> History::ConvertTimestamps(const std::deque<Item>& items) {
  const auto nanoseconds = clock_.makeConverter();
  std::vector<Item> list(items.begin(), items.end());
  for (Item& item : list) item.time_.t_ = nanoseconds(item.time_.approx_t_) / 1000;
  return list;
}

std::vector<TraceEntry> History::ListEntries(DeviceIndex device) {
  const std::lock_guard lock(mutex_);
  return ConvertTimestamps(entries_[device]);
}

std::vector<c10::CachingDeviceAllocator::AnnotationEntry> History::ListAnnotations() {
  const std::lock_guard lock(mutex_);
  return ConvertTimestamps(annotations_);
}

}  // namespace millpond::torch
