#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "common.h"

namespace millpond::torch {

// Attaches one device's PyTorch streams to the pool. This is safe because PyTorch never destroys
// them and notifies its allocator before a capture begins. Thread-safe.
class StreamAttachments {
 public:
  // Returns false for an external stream, which is never attached.
  bool Attach(millpond_pool* pool, c10::cuda::CUDAStream stream) {
    const auto id = static_cast<std::size_t>(stream.id());
    return (id < kMaxStreamCount && is_attached_[id].load(std::memory_order_relaxed)) ||
           AttachSlowPath(pool, stream);
  }
  bool IsAttached(cudaStream_t stream);

  // Announces all attached streams until the last capture ends, since any can join a capture. Can
  // block on another thread's device synchronization: hold no lock that a cache hit needs.
  void BeginCapture(millpond_pool* pool, cudaStream_t origin);
  void EndCapture();
  bool IsCapturing() const { return capture_count_ > 0; }

 private:
  static constexpr std::size_t kMaxStreamCount = 4096;

  bool AttachSlowPath(millpond_pool* pool, c10::cuda::CUDAStream stream);
  void AttachLocked(millpond_pool* pool, cudaStream_t stream, std::size_t id);
  void AnnounceCapture(millpond_pool* pool, cudaStream_t stream);
  void EndCaptureLocked();

  std::array<std::atomic<bool>, kMaxStreamCount> is_attached_{
      true};                  // The default stream's id is 0.
  std::mutex capture_mutex_;  // Acquired before mutex_. May be held while blocking.
  std::vector<Registration> announcements_;
  std::mutex mutex_;  // Cache hits acquire it, so it is never held while blocking.
  std::vector<std::pair<cudaStream_t, Registration>> attached_;
  std::set<std::pair<cudaStream_t, std::size_t>> deferred_streams_;  // Handles and ids.
  millpond_pool* pool_ = nullptr;
  std::atomic<int> capture_count_ = 0;
};

}  // namespace millpond::torch
