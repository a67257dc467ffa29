#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "common.h"
#include "native_pools.h"
#include "stream_attachments.h"

namespace millpond::torch {

// One device's graph pools and MemPools, and the routing of allocations to them. Thread-safe.
class MemPools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;
  struct Target {
    MempoolId_t id = kNoPool;
    // Null for a pool that the native allocator serves.
    std::shared_ptr<millpond_private_pool> private_pool;

    std::size_t GetCachedBytes() const;
  };

  MemPools(DeviceIndex device, caching::CUDAAllocator& native, NativePools& native_pools,
           StreamAttachments& attachments)
      : device_(device), native_(native), native_pools_(native_pools), attachments_(attachments) {}

  // `is_native` and `source`, a custom allocator that requires it, apply only to a new pool.
  void Retain(millpond_pool* pool, MempoolId_t id, bool is_native,
              std::shared_ptr<caching::CUDAAllocator> source);
  void Release(MempoolId_t id);
  // If `id` is the most recently released pool, returns the bytes that it had cached, and 0 on
  // later calls. Returns 0 for any other pool.
  std::size_t ConsumeReleasedPoolBytes(MempoolId_t id);
  int GetUseCount(MempoolId_t id);
  void SetNoSplit(MempoolId_t id);
  void SetUseOnOom(MempoolId_t id, bool use_on_oom);

  void BeginRoute(millpond_pool* pool, MempoolId_t id, const Filter& filter, bool is_native);
  void EndRoute(MempoolId_t id);
  std::optional<Target> FindRoute(cudaStream_t stream) {
    return is_routing_.load(std::memory_order_relaxed) ? FindRouteSlowPath(stream) : std::nullopt;
  }

  Target Find(MempoolId_t id);
  // Lists the pools whose use count is positive.
  std::vector<Target> List(bool only_use_on_oom = false);
  // Also finds released pools. Returns kNoPool for an unknown `private_id`.
  MempoolId_t FindMempoolId(std::uint64_t private_id);

 private:
  struct Pool {
    Target target;
    int use_count = 0;
    bool use_on_oom = false;
  };
  struct Routing {
    MempoolId_t id;
    Filter filter;  // Null once its capture has failed.
    std::optional<cudaStream_t> capture;
    std::thread::id thread;
  };

  Pool& GetPool(MempoolId_t id);
  std::optional<Target> FindRouteSlowPath(cudaStream_t stream);
  void EndCapture(Routing& routing);

  DeviceIndex device_;
  caching::CUDAAllocator& native_;
  NativePools& native_pools_;
  StreamAttachments& attachments_;
  std::atomic<bool> is_routing_ = false;
  std::recursive_mutex mutex_;
  std::map<MempoolId_t, Pool> pools_;
  std::map<std::uint64_t, MempoolId_t> ids_;
  std::vector<Routing> routings_;
  std::pair<MempoolId_t, std::size_t> last_released_;
};

}  // namespace millpond::torch
