#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "allocator/base/mutex.h"
#include "allocator/driver/context.h"
#include "allocator/driver/owned_stream.h"
#include "allocator/streams/stream_identity.h"

namespace millpond::internal {

// The lifetime of one graph's memory, or of the memory that a GraphPool or a PrivatePool shares. A
// graph stores addresses, so it uses a block until it and its executables are destroyed and their
// launches have completed.
struct GraphPoolState {
  bool IsUnreferenced() const { return graph_count == 0 && announcement_count == 0; }

  std::atomic<int> graph_count = 0;
  std::atomic<int> announcement_count = 0;  // A PrivatePool counts as one while it exists.
  // Nonzero for a PrivatePool. It also serves work outside graphs, so its memory is reusable only
  // after a context-wide wait or event.
  std::uint64_t private_id = 0;
};

struct Capture {
  std::shared_ptr<GraphPoolState> graph_pool;  // Null for no capture.
  std::uint64_t id = 0;

  explicit operator bool() const { return graph_pool != nullptr; }
};

// The graphs that captured work on a block or a library handle, and may use it while they exist.
class GraphUsers {
 public:
  void Add(const Capture& capture);
  bool empty() const { return graph_pools_.empty(); }
  bool IsOnly(const GraphPoolState& graph_pool) const {
    return graph_pools_.size() == 1 && graph_pools_[0].get() == &graph_pool;
  }
  bool AreUnreferenced() const {
    return std::ranges::all_of(graph_pools_, &GraphPoolState::IsUnreferenced);
  }

 private:
  std::vector<std::shared_ptr<GraphPoolState>> graph_pools_;
};

// See DeclareAllCapturesAnnounced.
std::atomic<bool>& AreAllCapturesAnnounced();

// The graph captures on one device, shared by all of its pools. Thread-safe.
class CaptureTracker {
 public:
  explicit CaptureTracker(int ordinal) : context_(ordinal) {}
  CaptureTracker(const CaptureTracker&) = delete;
  CaptureTracker& operator=(const CaptureTracker&) = delete;
  ~CaptureTracker();

  // Returns the capture of a capturing stream. Its graph now references `shared`, or a new state if
  // that is null. For an invalidated capture the state is unreferenced. A capture that is not
  // announced is observed from now on, so that its end is known without using `handle` again.
  Capture RegisterCapture(CUstream handle, const std::shared_ptr<GraphPoolState>& shared,
                          bool is_announced);

  // Whether a capture is announced, or has called a pool and not ended.
  bool HasKnownCapture() { return announcement_count_ > 0 || HasOpenObservedCapture(); }
  // The same, or one is open on a blocking stream. CUDA has no query for other captures.
  bool MayBeCapturing();

  void AddAnnouncement() { ++announcement_count_; }
  void RemoveAnnouncement() { --announcement_count_; }
  // Waits for each NoCaptureScope that predates an announcement. Call it with no lock held.
  void WaitForContextOperations();

  void CountPrivatePool(int change) { private_pool_count_ += change; }
  // Whether a graph that was captured on this device can still be launched.
  bool HasLiveGraphs();

 private:
  friend class NoCaptureScope;
  void ObserveCapture(CUstream handle, std::uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasOpenObservedCapture();
  // Returns whether an open capture remains.
  bool RemoveEndedCaptures() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Context context_;
  Mutex mutex_;
  absl::flat_hash_map<std::pair<std::uint64_t, const GraphPoolState*>,
                      std::shared_ptr<GraphPoolState>>
      graph_pools_ ABSL_GUARDED_BY(mutex_);
  // By capture id. Each stream has joined its capture, so it is capturing until that ends.
  absl::flat_hash_map<std::uint64_t, OwnedStream> observer_streams_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> announcement_count_ = 0;
  std::atomic<int> context_operation_count_ = 0;
  std::atomic<int> private_pool_count_ = 0;
};

// Guards a context-wide wait or event, which would invalidate any open capture. It converts to true
// if no capture is known, and then no announcement completes until the scope ends. It never blocks,
// so it can be created under any lock.
class NoCaptureScope {
 public:
  explicit NoCaptureScope(CaptureTracker& captures);
  NoCaptureScope(const NoCaptureScope&) = delete;
  NoCaptureScope& operator=(const NoCaptureScope&) = delete;
  ~NoCaptureScope() { Release(); }

  explicit operator bool() const { return captures_ != nullptr; }

 private:
  void Release();

  CaptureTracker* captures_ = nullptr;
};

}  // namespace millpond::internal
