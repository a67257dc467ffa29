#include "mem_pools.h"

#include <algorithm>

namespace millpond::torch {
namespace {

bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

MemPools::Pool& MemPools::GetPool(MempoolId_t id) {
  const auto found = pools_.find(id);
  TORCH_CHECK(found != pools_.end(), "There is no memory pool (", id.first, ", ", id.second, ").");
  return found->second;
}

void MemPools::Retain(millpond_pool* pool, MempoolId_t id, bool is_native,
                      std::shared_ptr<caching::CUDAAllocator> source) {
  const std::lock_guard lock(mutex_);
  if (!pools_.contains(id)) {
    Target target{id};
    if (is_native) {
      native_.createOrIncrefPool(device_, id, std::move(source));
    } else {
      millpond_private_pool* private_pool = nullptr;
      std::uint64_t private_id = 0;
      CheckStatus(millpond_create_private_pool(pool, &private_pool, &private_id));
      target.private_pool = {private_pool, millpond_destroy_private_pool};
      ids_[private_id] = id;
    }
    pools_[id].target = target;
  }
  ++GetPool(id).use_count;
}

void MemPools::Release(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  if (--GetPool(id).use_count > 0) return;
  if (GetPool(id).target.private_pool == nullptr) native_.releasePool(device_, id);
  last_released_ = {id, GetPool(id).target.GetCachedBytes()};
  pools_.erase(id);
}

std::size_t MemPools::ConsumeReleasedPoolBytes(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  return last_released_.first == id ? std::exchange(last_released_.second, 0) : 0;
}

std::size_t MemPools::Target::GetCachedBytes() const {
  std::size_t bytes = 0;
  if (private_pool != nullptr)
    CheckStatus(millpond_private_cached_bytes(private_pool.get(), &bytes));
  return bytes;
}

int MemPools::GetUseCount(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  return pools_.contains(id) ? GetPool(id).use_count : 0;
}

// PyTorch calls this before the pool's first allocation.
void MemPools::SetNoSplit(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(GetPool(id).target.private_pool, nullptr) != nullptr)
    native_.createOrIncrefPool(device_, id);
  native_.setNoSplit(device_, id);
}

void MemPools::SetUseOnOom(MempoolId_t id, bool use_on_oom) {
  const std::lock_guard lock(mutex_);
  if (pools_.contains(id)) GetPool(id).use_on_oom = use_on_oom;
}

void MemPools::BeginRoute(millpond_pool* pool, MempoolId_t id, const Filter& filter,
                          bool is_native) {
  std::unique_lock lock(mutex_);
  TORCH_CHECK(
      std::ranges::none_of(
          routings_, [&](const Routing& existing) { return existing.id == id && existing.filter; }),
      "beginAllocateToPool: already recording to mempool_id");
  Routing routing{id, filter, std::nullopt, std::this_thread::get_id()};
  // A graph's filter accepts the current stream only once its capture has begun.
  if (cudaStream_t current = c10::cuda::getCurrentCUDAStream(device_);
      current != nullptr && (IsCapturing(current) || !filter(current))) {
    lock.unlock();
    attachments_.BeginCapture(pool, current);
    lock.lock();
    routing.capture = current;
  }
  Retain(pool, id, is_native, nullptr);
  const bool is_capture = routing.capture.has_value();
  routings_.insert(routings_.begin(), std::move(routing));
  is_routing_ = true;
  if (GetPool(id).target.private_pool != nullptr) return;
  lock.unlock();
  native_pools_.BeginRoute(id, filter, is_capture);
}

void MemPools::EndCapture(Routing& routing) {
  if (std::exchange(routing.capture, std::nullopt)) attachments_.EndCapture();
  routing.filter = nullptr;
  native_pools_.EndRoute(routing.id);
  is_routing_ =
      std::ranges::any_of(routings_, [](const Routing& other) { return other.filter != nullptr; });
}

void MemPools::EndRoute(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  const auto routing = std::ranges::find(routings_, id, &Routing::id);
  TORCH_CHECK(routing != routings_.end(), "endAllocatePool: not currently recording to mempool_id");
  EndCapture(*routing);
  routings_.erase(routing);
}

std::optional<MemPools::Target> MemPools::FindRouteSlowPath(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  for (Routing& routing : routings_) {
    // PyTorch does not always end the route of a capture that has failed.
    if (routing.capture && routing.thread == std::this_thread::get_id() &&
        !IsCapturing(*routing.capture)) {
      EndCapture(routing);
    }
    if (routing.filter && routing.filter(stream)) return GetPool(routing.id).target;
  }
  return std::nullopt;
}

MemPools::Target MemPools::Find(MempoolId_t id) {
  const std::lock_guard lock(mutex_);
  return GetPool(id).target;
}

std::vector<MemPools::Target> MemPools::List(bool only_use_on_oom) {
  const std::lock_guard lock(mutex_);
  std::vector<Target> targets;
  for (const auto& [id, pool] : pools_) {
    if (pool.use_on_oom || !only_use_on_oom) targets.push_back(pool.target);
  }
  return targets;
}

MempoolId_t MemPools::FindMempoolId(std::uint64_t private_id) {
  const std::lock_guard lock(mutex_);
  const auto found = ids_.find(private_id);
  return found != ids_.end() ? found->second : kNoPool;
}

}  // namespace millpond::torch
