#include "native_pools.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>

namespace millpond::torch {
namespace {

thread_local bool is_in_native_allocation = false;

}  // namespace

void NativePools::BeginRoute(MempoolId_t pool, std::function<bool(cudaStream_t)> filter,
                             bool is_capture) {
  // PyTorch 2.11 processes its events only in an allocation outside any MemPool.
  if (has_events_ && !attachments_.IsCapturing()) native_.raw_delete(Allocate(1, nullptr));
  native_.beginAllocateToPool(device_, pool, std::move(filter));
  native_.releasePool(device_, pool);  // MemPools holds the only reference.
  const std::lock_guard lock(mutex_);
  is_capture_by_route_[pool] = is_capture;
}

void NativePools::EndRoute(MempoolId_t pool) {
  std::unique_lock lock(mutex_);
  const bool has_route = is_capture_by_route_.erase(pool) > 0;
  lock.unlock();
  if (has_route) native_.endAllocateToPool(device_, pool);
}

void* NativePools::Allocate(std::size_t bytes, cudaStream_t stream) {
  FreeDeferredBlocks();
  // Bypass the interposer: these segments are counted as PyTorch's, and may be exported or
  // registered.
  const auto restore_flags = c10::make_scope_exit([previous = millpond_want_plain_allocations(1)] {
    millpond_want_plain_allocations(previous);
    is_in_native_allocation = false;
  });
  is_in_native_allocation = true;
  return native_.raw_alloc_with_stream(bytes, stream);
}

void* NativePools::AllocateWithoutRoute(MempoolId_t pool, std::size_t bytes, cudaStream_t stream) {
  if (const std::lock_guard lock(mutex_); is_capture_by_route_.contains(pool)) return nullptr;
  const auto is_this_thread = [thread = std::this_thread::get_id()](cudaStream_t) {
    return thread == std::this_thread::get_id();
  };
  BeginRoute(pool, is_this_thread, /*is_capture=*/false);
  const auto end_route = c10::make_scope_exit([&] { EndRoute(pool); });
  return Allocate(bytes, stream);
}

void NativePools::RecordUse(void* pointer, c10::cuda::CUDAStream stream) {
  c10::DataPtr data(pointer, pointer, native_.raw_deleter(), {c10::kCUDA, device_});
  const auto release_ownership = c10::make_scope_exit([&] { data.release_context(); });
  native_.recordStream(data, stream);
  has_events_ = true;
  const std::lock_guard lock(mutex_);
  blocks_with_stream_uses_.insert(pointer);
}

void NativePools::Free(void* pointer) {
  if (has_events_) {
    // During a capture that it does not know, the native free would record its events into the
    // graph.
    const std::lock_guard lock(mutex_);
    if (blocks_with_stream_uses_.erase(pointer) > 0 && attachments_.IsCapturing() &&
        std::ranges::none_of(is_capture_by_route_,
                             [](const auto& route) { return route.second; })) {
      has_deferred_frees_ = true;
      return deferred_frees_.push_back(pointer);
    }
  }
  native_.raw_delete(pointer);
}

void NativePools::ForgetBlock(void* pointer) {
  const std::lock_guard lock(mutex_);
  blocks_with_stream_uses_.erase(pointer);
}

void NativePools::ReleaseCache() {
  if (is_in_native_allocation || attachments_.IsCapturing()) return;
  FreeDeferredBlocks();
  native_.emptyCache(kNoPool);
}

void NativePools::FreeDeferredBlocks() {
  if (!has_deferred_frees_ || attachments_.IsCapturing()) return;
  std::unique_lock lock(mutex_);
  has_deferred_frees_ = false;
  const std::vector<void*> deferred_frees = std::exchange(deferred_frees_, {});
  lock.unlock();
  for (void* pointer : deferred_frees) native_.raw_delete(pointer);
}

}  // namespace millpond::torch
