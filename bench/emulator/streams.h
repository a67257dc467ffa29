#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "bench/emulator/race_detector.h"
#include "bench/emulator/scheduler.h"

namespace millpond::emulator {

struct Graph {
  std::vector<Kernel> kernels;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct Stream;

struct Capture {
  std::uint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  const Stream* origin = nullptr;
  Graph* graph = nullptr;
  bool is_invalidated = false;
  bool has_ended = false;
  bool is_unjoined = false;
  bool is_unannounced = false;
  std::vector<Stream*> streams;      // The origin and all streams forked from it.
  VectorClock removed_dependencies;  // Captured work that need not be joined to the origin.
};

struct Stream {
  QueueId queue = 0;
  int device = 0;
  bool is_blocking = true;  // Synchronizes implicitly with the legacy stream.
  bool is_legacy = false;
  std::shared_ptr<Capture> capture;
  double microseconds = 0;  // The total duration of its kernels.
  int priority = 0;
  int green_context = 0;                 // The number of its green context, or 0.
  std::set<const void*> attached_pools;  // These pools assume that it is not capturing.
  VectorClock
      capture_dependencies;  // The captured work that the next node depends on, transitively.

  bool IsCapturing() const { return capture != nullptr && !capture->has_ended; }
};

struct Event {
  bool is_alive = false;
  int device = 0;
  std::optional<SyncPoint> sync_point;
  double microseconds = 0;
  std::shared_ptr<Capture> capture;
  VectorClock capture_dependencies;
  std::atomic<std::uint64_t> completion_tick =
      0;  // The only state used if Config::checks is false.
};

// Streams, events and graph captures, as cuda.h specifies them. Methods throw DriverError on
// failure.
class Streams {
 public:
  Streams(Scheduler& scheduler, RaceDetector& race_detector, ViolationLog& violations)
      : scheduler_(scheduler), race_detector_(race_detector), violations_(violations) {}

  CUstream Create(int device, bool is_blocking, int green_context = 0);
  void Destroy(CUstream handle);
  // Destroys all streams and events of `device`.
  void DestroyDeviceObjects(int device);
  // The default streams are those of `current_device`, which is negative without a context.
  Stream& Find(CUstream handle, int current_device);

  // Ignores a destroyed stream.
  void SetAttached(const void* pool, CUstream handle, bool is_attached);
  void DetachAll(const void* pool);

  CUevent CreateEvent(int device);
  void DestroyEvent(CUevent handle);
  Event& Find(CUevent handle);
  std::size_t event_count() const { return event_count_; }
  // Keeps valid the events that `previous` inherited and, if `include_created`, those that it
  // created.
  void InheritEvents(Streams& previous, bool include_created);

  void Launch(Stream& stream, const Kernel& kernel);
  void Launch(Stream& stream, const std::shared_ptr<const Graph>& graph);
  void RecordEvent(Event& event, Stream& stream);
  void RecordContextEvent(Event& event, int device);
  void WaitEvent(Stream& stream, const Event& event);

  // Return the sync points that a query or synchronization waits for.
  SyncPoint GetSyncPoint(Stream& stream);
  std::optional<SyncPoint> GetSyncPoint(const Event& event);
  // The primary context includes its green contexts.
  std::vector<SyncPoint> GetDeviceSyncPoints(int device, const char* call);
  std::vector<SyncPoint> GetGreenContextSyncPoints(int green_context);

  void BeginCapture(Stream& stream, CUstreamCaptureMode mode, Graph& graph);
  const Capture& EndCapture(Stream& stream);
  static void ClearCaptureDependencies(Stream& stream);
  bool WouldJoinCapture(const Stream& legacy) const;
  bool IsAnyCapturing() const { return !captures_.empty(); }
  // Invalidates a capture, and throws, if its mode and `thread_mode` prohibit potentially unsafe
  // calls such as `call`.
  void RequireAllowedDuringCapture(CUstreamCaptureMode thread_mode, const char* call);
  [[noreturn]] void Invalidate(Capture& capture, CUresult result, const char* call);

 private:
  Stream& AddStream(int device, bool is_blocking);
  Stream& GetLegacyStream(int device);
  void ApplyLegacyStreamOrdering(Stream& stream);

  Scheduler& scheduler_;
  RaceDetector& race_detector_;
  ViolationLog& violations_;
  std::deque<Stream> streams_;
  std::vector<Stream*>
      blocking_streams_;  // Blocking streams used since the last use of their legacy stream.
  std::map<CUstream, Stream*> streams_by_handle_;
  std::vector<CUstream> free_handles_;
  std::map<int, Stream*> legacy_streams_;
  std::map<std::pair<std::uint64_t, int>, Stream*> per_thread_streams_;
  std::vector<std::shared_ptr<Capture>> captures_;
  std::uint64_t last_capture_id_ = 0;

  // One array gives ascending handles: some allocators sort their lists by handle.
  static constexpr std::size_t kMaxEventCount = std::size_t{1} << 20;
  struct Slot {
    Slot() = default;
    Slot(Slot&& /*other*/) noexcept {}
    Event event;
  };
  std::vector<Slot> events_;
  std::vector<std::vector<Slot>> inherited_events_;
  std::deque<Event*> free_events_;
  std::size_t event_count_ = 0;
};

}  // namespace millpond::emulator
