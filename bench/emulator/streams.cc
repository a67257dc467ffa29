#include "bench/emulator/streams.h"

#include <algorithm>
#include <utility>

namespace millpond::emulator {
namespace {

constexpr std::uintptr_t kFirstStreamHandle = 0x10000;
constexpr std::uintptr_t kHandleStep = 0x100;
// A destroyed event's handle is reused only after this many more are destroyed, to detect use after
// destruction.
constexpr std::size_t kQuarantinedEventCount = 4096;

std::uint64_t GetThreadId() {
  static std::atomic<std::uint64_t> thread_count = 0;
  thread_local const std::uint64_t id = ++thread_count;
  return id;
}

void MergeDependencies(const VectorClock& source, VectorClock& destination) {
  for (const auto& [queue, count] : source)
    destination[queue] = std::max(destination[queue], count);
}

bool HasBlockingStream(const Capture& capture, int device) {
  return std::ranges::any_of(capture.streams, [device](const Stream* stream) {
    return stream->is_blocking && stream->device == device;
  });
}

}  // namespace

Stream& Streams::AddStream(int device, bool is_blocking) {
  return streams_.emplace_back(Stream{scheduler_.AddQueue(), device, is_blocking});
}

Stream& Streams::GetLegacyStream(int device) {
  Stream*& legacy = legacy_streams_[device];
  if (legacy == nullptr) {
    legacy = &AddStream(device, /*is_blocking=*/false);
    legacy->is_legacy = true;
  }
  return *legacy;
}

// Reuses the most recently destroyed handle immediately, which is the worst case for callers.
CUstream Streams::Create(int device, bool is_blocking, int green_context) {
  if (free_handles_.empty()) {
    free_handles_.push_back(
        reinterpret_cast<CUstream>(kFirstStreamHandle + streams_by_handle_.size() * kHandleStep));
  }
  CUstream handle = free_handles_.back();
  free_handles_.pop_back();
  streams_by_handle_[handle] = &AddStream(device, is_blocking);
  streams_.back().green_context = green_context;
  return handle;
}

void Streams::Destroy(CUstream handle) {
  Find(handle, -1);
  streams_by_handle_.erase(handle);
  free_handles_.push_back(handle);
}

void Streams::DestroyDeviceObjects(int device) {
  for (const auto& [handle, stream] : std::map(streams_by_handle_)) {
    if (stream->device == device) Destroy(handle);
  }
  for (auto& [event] : events_) {
    if (event.is_alive && event.device == device) DestroyEvent(reinterpret_cast<CUevent>(&event));
  }
}

Stream& Streams::Find(CUstream handle, int current_device) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    Require(current_device >= 0, CUDA_ERROR_INVALID_CONTEXT);
    if (handle != CU_STREAM_PER_THREAD) return GetLegacyStream(current_device);
    Stream*& stream = per_thread_streams_[{GetThreadId(), current_device}];
    if (stream == nullptr) stream = &AddStream(current_device, /*is_blocking=*/true);
    return *stream;
  }
  const auto found = streams_by_handle_.find(handle);
  if (found == streams_by_handle_.end()) {
    violations_.ReportAndThrow(ViolationKind::kInvalidHandle, CUDA_ERROR_INVALID_HANDLE, "stream ",
                               handle, " is used after its destruction");
  }
  return *found->second;
}

void Streams::SetAttached(const void* pool, CUstream handle, bool is_attached) {
  const auto found = streams_by_handle_.find(handle);
  if (found == streams_by_handle_.end()) return;
  if (is_attached) {
    found->second->attached_pools.insert(pool);
  } else {
    found->second->attached_pools.erase(pool);
  }
}

void Streams::DetachAll(const void* pool) {
  for (const auto& [handle, stream] : streams_by_handle_) stream->attached_pools.erase(pool);
}

CUevent Streams::CreateEvent(int device) {
  events_.reserve(kMaxEventCount);
  Event* event = nullptr;
  if (free_events_.size() > kQuarantinedEventCount) {
    event = free_events_.front();
    free_events_.pop_front();
  } else {
    Require(events_.size() < kMaxEventCount, CUDA_ERROR_OUT_OF_MEMORY);
    event = &events_.emplace_back().event;
  }
  event->is_alive = true;
  event->device = device;
  event->completion_tick = 0;
  ++event_count_;
  return reinterpret_cast<CUevent>(event);
}

void Streams::DestroyEvent(CUevent handle) {
  Event& event = Find(handle);
  event.is_alive = false;
  event.sync_point.reset();
  event.capture.reset();
  free_events_.push_back(&event);
  --event_count_;
}

Event& Streams::Find(CUevent handle) {
  const auto contains_handle = [&](const std::vector<Slot>& slots) {
    const std::size_t offset =
        reinterpret_cast<std::uintptr_t>(handle) - reinterpret_cast<std::uintptr_t>(slots.data());
    return offset / sizeof(Slot) < slots.size() && offset % sizeof(Slot) == 0;
  };
  auto* event = reinterpret_cast<Event*>(handle);
  if (!(contains_handle(events_) || std::ranges::any_of(inherited_events_, contains_handle)) ||
      !event->is_alive) {
    violations_.ReportAndThrow(ViolationKind::kInvalidHandle, CUDA_ERROR_INVALID_HANDLE, "event ",
                               handle, " is used after its destruction");
  }
  return *event;
}

void Streams::InheritEvents(Streams& previous, bool include_created) {
  inherited_events_ = std::move(previous.inherited_events_);
  if (include_created && previous.event_count_ > 0)
    inherited_events_.push_back(std::move(previous.events_));
  for (std::vector<Slot>& slots : inherited_events_) {
    for (Slot& slot : slots) slot.event.sync_point.reset();
  }
}

bool Streams::WouldJoinCapture(const Stream& legacy) const {
  return std::ranges::any_of(
      captures_, [&](const auto& capture) { return HasBlockingStream(*capture, legacy.device); });
}

// Implicit synchronization: the legacy stream waits for the device's blocking streams, and each
// blocking stream waits for the legacy stream.
void Streams::ApplyLegacyStreamOrdering(Stream& stream) {
  if (stream.is_blocking) {
    scheduler_.AddDependency(stream.queue,
                             scheduler_.GetTail(GetLegacyStream(stream.device).queue));
    if (std::ranges::find(blocking_streams_, &stream) == blocking_streams_.end())
      blocking_streams_.push_back(&stream);
  }
  if (!stream.is_legacy) return;
  for (const auto& capture : captures_) {
    if (HasBlockingStream(*capture, stream.device)) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "use of the legacy stream");
    }
  }
  std::erase_if(blocking_streams_, [&](const Stream* other) {
    if (other->device == stream.device)
      scheduler_.AddDependency(stream.queue, scheduler_.GetTail(other->queue));
    return other->device == stream.device;
  });
}

void Streams::Launch(Stream& stream, const Kernel& kernel) {
  if (stream.IsCapturing()) {
    if (!stream.attached_pools.empty() && !std::exchange(stream.capture->is_unannounced, true)) {
      violations_.Report(ViolationKind::kUnannouncedCapture,
                         "work is captured on an attached stream without Pool::AnnounceCapture, so "
                         "the pool may reuse the graph's memory for other blocks");
    }
    std::vector<Kernel>& kernels = stream.capture->graph->kernels;
    kernels.push_back(kernel);
    stream.capture_dependencies[stream.queue] = kernels.size();
    return;
  }
  ApplyLegacyStreamOrdering(stream);
  race_detector_.CheckAccess(
      scheduler_.Enqueue(stream.queue,
                         {kernel.start_signal, kernel.wait_signal, nullptr, kernel.can_complete}),
      stream.device, kernel);
  stream.microseconds += kernel.microseconds;
}

void Streams::Launch(Stream& stream, const std::shared_ptr<const Graph>& graph) {
  Require(!stream.IsCapturing(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  for (const Kernel& kernel : graph->kernels) Launch(stream, kernel);
  if (!graph->user_objects.empty()) scheduler_.Enqueue(stream.queue, {.retained_object = graph});
}

void Streams::RecordEvent(Event& event, Stream& stream) {
  Require(event.device == stream.device, CUDA_ERROR_INVALID_HANDLE);
  if (stream.IsCapturing()) {
    event.capture = stream.capture;
    event.capture_dependencies = stream.capture_dependencies;
    return;
  }
  ApplyLegacyStreamOrdering(stream);
  scheduler_.Enqueue(stream.queue, {});
  event.capture.reset();
  event.sync_point = scheduler_.GetTail(stream.queue);
  event.microseconds = stream.microseconds;
}

void Streams::RecordContextEvent(Event& event, int device) {
  Require(event.device == device, CUDA_ERROR_INVALID_HANDLE);
  auto dependencies = std::make_shared<VectorClock>();
  for (const SyncPoint& sync_point : GetDeviceSyncPoints(device, "cuCtxRecordEvent")) {
    if (scheduler_.IsObservedByHost(sync_point.position)) continue;
    (*dependencies)[sync_point.position.queue] = sync_point.position.count;
    MergeDependencies(*sync_point.dependencies, *dependencies);
  }
  event.capture.reset();
  event.sync_point = {{}, std::move(dependencies)};
}

void Streams::WaitEvent(Stream& stream, const Event& event) {
  const bool is_captured = event.capture != nullptr && !event.capture->has_ended;
  if (stream.IsCapturing() && stream.capture != event.capture) {
    Invalidate(*stream.capture,
               is_captured ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
               "a wait for an event recorded outside the capture");
  }
  if (is_captured) {
    if (!stream.IsCapturing()) event.capture->streams.push_back(&stream);
    stream.capture = event.capture;
    MergeDependencies(event.capture_dependencies, stream.capture_dependencies);
  } else if (const std::optional<SyncPoint> sync_point = GetSyncPoint(event)) {
    ApplyLegacyStreamOrdering(stream);
    scheduler_.AddDependency(stream.queue, *sync_point);
  }
}

SyncPoint Streams::GetSyncPoint(Stream& stream) {
  if (stream.IsCapturing()) {
    Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "a query or synchronization of the capturing stream");
  }
  if (stream.is_legacy) ApplyLegacyStreamOrdering(stream);
  return scheduler_.GetTail(stream.queue);
}

std::vector<SyncPoint> Streams::GetGreenContextSyncPoints(int green_context) {
  std::vector<SyncPoint> sync_points;
  for (Stream& stream : streams_) {
    if (stream.green_context == green_context) sync_points.push_back(GetSyncPoint(stream));
  }
  return sync_points;
}

std::optional<SyncPoint> Streams::GetSyncPoint(const Event& event) {
  if (event.capture != nullptr) {
    Invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT,
               "use of a captured event outside the capture");
  }
  return event.sync_point;
}

std::vector<SyncPoint> Streams::GetDeviceSyncPoints(int device, const char* call) {
  for (const auto& capture : captures_) {
    if (capture->origin->device == device) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call);
    }
  }
  std::vector<SyncPoint> sync_points;
  for (const Stream& stream : streams_) {
    if (stream.device == device) sync_points.push_back(scheduler_.GetTail(stream.queue));
  }
  return sync_points;
}

void Streams::BeginCapture(Stream& stream, CUstreamCaptureMode mode, Graph& graph) {
  Require(!stream.is_legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Require(!stream.IsCapturing(), CUDA_ERROR_ILLEGAL_STATE);
  stream.capture = captures_.emplace_back(std::make_shared<Capture>(
      Capture{++last_capture_id_, mode, std::this_thread::get_id(), &stream, &graph}));
  stream.capture->streams.push_back(&stream);
}

const Capture& Streams::EndCapture(Stream& stream) {
  Require(stream.IsCapturing(), CUDA_ERROR_ILLEGAL_STATE);
  Capture& capture = *stream.capture;
  Require(capture.origin == &stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  capture.has_ended = true;
  VectorClock joined = stream.capture_dependencies;
  MergeDependencies(capture.removed_dependencies, joined);
  for (Stream* member : capture.streams) {
    for (const auto& [queue, count] : std::exchange(member->capture_dependencies, {})) {
      capture.is_unjoined |= count > joined[queue];
    }
  }
  std::erase(captures_, stream.capture);
  return capture;
}

void Streams::ClearCaptureDependencies(Stream& stream) {
  MergeDependencies(std::exchange(stream.capture_dependencies, {}),
                    stream.capture->removed_dependencies);
}

void Streams::RequireAllowedDuringCapture(CUstreamCaptureMode thread_mode, const char* call) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& capture : captures_) {
    if (capture->thread == std::this_thread::get_id()
            ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                  thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call);
    }
  }
}

void Streams::Invalidate(Capture& capture, CUresult result, const char* call) {
  capture.is_invalidated = true;
  violations_.ReportAndThrow(ViolationKind::kIllegalCall, result,
                             "a graph capture is invalidated by ", call);
}

}  // namespace millpond::emulator
