#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "allocator/base/mutex.h"
#include "allocator/libraries/guard.h"
#include "allocator/libraries/workspace_allocator.h"
#include "millpond/libraries.h"

namespace millpond::internal {

enum class HandleKind { kCublas, kCublasLt, kCudnn };

struct Handle {
  HandlePool& owner;
  HandleKind kind;
  void* context = nullptr;
  bool in_capture = false;    // Whether `stream` was capturing when the current lease began.
  CUstream stream = nullptr;  // The stream of the current lease.
  GraphUsers graphs;
  std::atomic<int> plan_list_count =
      0;  // Cached plan lists built with this handle, which must outlive them.
};

// Leases handles in LIFO order, so their count equals the peak number of concurrent leases.
//
// A workspace is allocated for one lease. The pool therefore orders its reuse across streams, keeps
// it valid for a graph that captured it, and can reuse its memory between leases.
class HandlePool {
 public:
  HandlePool(Pool& pool, PoolImpl& impl, const LibraryOptions& options);
  HandlePool(const HandlePool&) = delete;
  HandlePool& operator=(const HandlePool&) = delete;
  ~HandlePool();

  Lease<cublasContext> AcquireCublas(Stream stream);
  Lease<cublasLtContext> AcquireCublasLt(Stream stream);
  Lease<cudnnContext> AcquireCudnn(Stream stream);
  void Release(Handle& handle);
  static Handle& GetHandle(const Lease<cudnnContext>& lease) { return *lease.handle_; }

  Pool& pool() { return pool_; }
  PoolImpl& impl() { return impl_; }
  Guard& guard() { return guard_; }
  WorkspaceAllocator& workspaces() { return workspaces_; }
  LibraryStatistics ReadStatistics() const;

 private:
  using IdleHandleList = std::vector<std::unique_ptr<Handle>>;

  IdleHandleList& GetIdleHandles(HandleKind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return idle_handles_.at(static_cast<std::size_t>(kind));
  }

  template <typename Context>
  Lease<Context> Acquire(HandleKind kind, Stream stream);
  std::unique_ptr<Handle> Create(HandleKind kind, bool in_capture);
  bool DestroyIdleHandles();

  Pool& pool_;
  PoolImpl& impl_;
  Guard guard_;
  WorkspaceAllocator workspaces_;
  std::size_t blas_workspace_bytes_;
  SpinLock lock_;
  // Both are indexed by HandleKind. The counts include leased handles.
  std::array<IdleHandleList, 3> idle_handles_ ABSL_GUARDED_BY(lock_);
  std::array<std::atomic<std::size_t>, 3> handle_counts_{};
  CallbackList<DeviceState::IdleResourceReleaser>::Id releaser_id_;
};

}  // namespace millpond::internal
