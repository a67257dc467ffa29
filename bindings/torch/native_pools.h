#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "common.h"
#include "stream_attachments.h"

namespace millpond::torch {

// Allocates from PyTorch's native allocator on one device, where a program needs exact segments or
// cudaMalloc memory. That allocator sees no other pool's allocations or captures, so this class
// triggers its event processing and defers frees during those captures.
class NativePools {
 public:
  NativePools(DeviceIndex device, caching::CUDAAllocator& native, StreamAttachments& attachments)
      : device_(device), native_(native), attachments_(attachments) {}

  void BeginRoute(MempoolId_t pool, std::function<bool(cudaStream_t)> filter, bool is_capture);
  // Does nothing unless `pool` was passed to BeginRoute.
  void EndRoute(MempoolId_t pool);

  // Allocates from the pool whose route accepts `stream`, or else from the default pool.
  void* Allocate(std::size_t bytes, cudaStream_t stream);
  // Returns null if `pool` has a route, and so belongs to another thread or stream.
  void* AllocateWithoutRoute(MempoolId_t pool, std::size_t bytes, cudaStream_t stream);
  void RecordUse(void* pointer, c10::cuda::CUDAStream stream);
  void Free(void* pointer);
  // For a block that the native allocator has freed on its own.
  void ForgetBlock(void* pointer);
  // Frees the blocks whose free was deferred, unless a capture is in progress.
  void FreeDeferredBlocks();
  // Releases cached segments to the driver, unless a capture is in progress or this thread is
  // inside Allocate.
  void ReleaseCache();

 private:
  DeviceIndex device_;
  caching::CUDAAllocator& native_;
  StreamAttachments& attachments_;
  std::atomic<bool> has_events_ = false;
  std::atomic<bool> has_deferred_frees_ = false;
  std::mutex mutex_;
  std::map<MempoolId_t, bool> is_capture_by_route_;
  std::unordered_set<void*> blocks_with_stream_uses_;
  std::vector<void*> deferred_frees_;
};

}  // namespace millpond::torch
