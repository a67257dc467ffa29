#include "allocator/libraries/handle_pool.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "allocator/driver/cublas_api.h"
#include "allocator/driver/cudnn_api.h"

namespace millpond::internal {
namespace {

constexpr int kHopperMajorVersion = 9;
constexpr int kDefaultMode = 0;  // CUBLAS_POINTER_MODE_HOST and CUBLAS_DEFAULT_MATH.

std::size_t GetRecommendedBlasWorkspaceBytes(const Context& context) {
  int major = 0;
  Check(Cuda().DeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                  context.device()),
        "cuDeviceGetAttribute");
  return major >= kHopperMajorVersion ? 32 * kMiB : 4 * kMiB;
}

template <typename Context>
int CreateWith(int (*create)(Context**), Handle& handle) {
  Context* context = nullptr;
  const int status = create(&context);
  handle.context = context;
  return status;
}

int CreateContext(Handle& handle) {
  switch (handle.kind) {
    case HandleKind::kCublas:
      return CreateWith(Cublas().create, handle);
    case HandleKind::kCublasLt:
      return CreateWith(CublasLt().create, handle);
    case HandleKind::kCudnn:
      break;
  }
  RequireCompatibleCudnn();
  // The first cudnnCreate call is not thread-safe.
  static Mutex creation_mutex;
  const MutexLock lock(creation_mutex);
  return CreateWith(Cudnn().create, handle);
}

void DestroyContext(const Handle& handle) {
  if (handle.kind == HandleKind::kCublas) {
    Cublas().destroy(static_cast<cublasContext*>(handle.context));
  } else if (handle.kind == HandleKind::kCublasLt) {
    CublasLt().destroy(static_cast<cublasLtContext*>(handle.context));
  } else {
    Cudnn().destroy(static_cast<cudnnContext*>(handle.context));
  }
}

}  // namespace

HandlePool::HandlePool(Pool& pool, PoolImpl& impl, const LibraryOptions& options)
    : pool_(pool),
      impl_(impl),
      guard_(impl),
      workspaces_(pool, options.workspaces),
      blas_workspace_bytes_(options.blas_workspace.value_or(
          GetRecommendedBlasWorkspaceBytes(impl.device().context()))),
      releaser_id_(impl.device().idle_resource_releasers().Add(
          [this](bool* any) { *any |= DestroyIdleHandles(); })) {}

// A handle that a live graph has captured is leaked until the context is destroyed.
HandlePool::~HandlePool() {
  if (!IsCudaUsable()) return;
  impl_.device().idle_resource_releasers().Remove(releaser_id_);
  try {
    DestroyIdleHandles();
  } catch (const Error&) {
    // After a sticky CUDA error, the handles are destroyed with the context.
  }
}

std::unique_ptr<Handle> HandlePool::Create(HandleKind kind, bool in_capture) {
  static constexpr std::array<GuardedCall, 3> kCalls = {{{"cublasCreate", CublasStatus},
                                                         {"cublasLtCreate", CublasStatus},
                                                         {"cudnnCreate", ExplainCudnnStatus}}};
  std::unique_ptr<Handle> handle(new Handle{*this, kind});
  const GuardedCall& call = kCalls.at(static_cast<std::size_t>(kind));
  guard_.Run(call, in_capture, [&] {
    const DriverScope scope(impl_.device().context());
    return CreateContext(*handle);
  });
  try {
    guard_.ReclaimOverQuota(call, in_capture);
  } catch (...) {
    // During a capture the handle is leaked, since destroying it synchronizes the device.
    if (const NoCaptureScope no_capture(impl_.device().captures()); no_capture) {
      const DriverScope scope(impl_.device().context());
      DestroyContext(*handle);
    }
    throw;
  }
  // Reserves capacity now, so that Release cannot throw.
  const SpinLockHolder lock(lock_);
  GetIdleHandles(kind).reserve(++handle_counts_.at(static_cast<std::size_t>(kind)));
  return handle;
}

template <typename Context>
Lease<Context> HandlePool::Acquire(HandleKind kind, Stream stream) {
  RequireUsableCuda();
  const Capture capture = impl_.cache().GetCapture(stream.handle());
  Lease<Context> lease;
  if (const SpinLockHolder lock(lock_); !GetIdleHandles(kind).empty()) {
    lease.handle_.reset(GetIdleHandles(kind).back().release());
    GetIdleHandles(kind).pop_back();
  }
  if (lease.handle_ == nullptr)
    lease.handle_.reset(Create(kind, static_cast<bool>(capture)).release());
  lease.handle_->in_capture = static_cast<bool>(capture);
  lease.handle_->stream = stream.handle();
  lease.handle_->graphs.Add(capture);
  lease.context_ = static_cast<Context*>(lease.handle_->context);
  if (kind != HandleKind::kCudnn)
    lease.workspace_ = workspaces_.AllocateWorkspace(blas_workspace_bytes_, stream);
  return lease;
}

Lease<cublasContext> HandlePool::AcquireCublas(Stream stream) {
  Lease<cublasContext> lease = Acquire<cublasContext>(HandleKind::kCublas, stream);
  const CublasApi& api = Cublas();
  guard_.Run({"Binding a cuBLAS handle", CublasStatus}, lease.handle_->in_capture, [&] {
    // cublasSetStream resets the workspace, so it must be called first.
    int status = api.set_stream(lease, stream.handle());
    if (status == 0)
      status = api.set_workspace(lease, lease.workspace_.data(), lease.workspace_.size());
    if (status == 0) status = api.set_pointer_mode(lease, kDefaultMode);
    return status == 0 ? api.set_math_mode(lease, kDefaultMode) : status;
  });
  return lease;
}

Lease<cublasLtContext> HandlePool::AcquireCublasLt(Stream stream) {
  return Acquire<cublasLtContext>(HandleKind::kCublasLt, stream);
}

Lease<cudnnContext> HandlePool::AcquireCudnn(Stream stream) {
  Lease<cudnnContext> lease = Acquire<cudnnContext>(HandleKind::kCudnn, stream);
  guard_.Run({"cudnnSetStream", ExplainCudnnStatus}, lease.handle_->in_capture, [&] {
    // cudnnSetStream may create internal streams in the current context.
    const ContextScope scope(impl_.device().context());
    return Cudnn().set_stream(lease, stream.handle());
  });
  return lease;
}

void HandlePool::Release(Handle& handle) {
  if (handle.kind == HandleKind::kCublas) {
    // A raw copy of the handle may outlive the lease, and must not write to the freed workspace.
    // Setting the stream restores cuBLAS's own workspace.
    auto* context = static_cast<cublasContext*>(handle.context);
    if (Cublas().set_stream(context, handle.stream) != 0)
      Cublas().set_workspace(context, nullptr, 0);
  }
  const SpinLockHolder lock(lock_);
  GetIdleHandles(handle.kind).emplace_back(&handle);
}

// Destroying a handle synchronizes the device, which would invalidate an open capture.
bool HandlePool::DestroyIdleHandles() {
  const NoCaptureScope no_capture(impl_.device().captures());
  if (!no_capture) return false;
  const DriverScope scope(impl_.device().context());
  std::vector<std::unique_ptr<Handle>> unused_handles;
  {
    const SpinLockHolder lock(lock_);
    for (std::size_t index = 0; index < idle_handles_.size(); ++index) {
      IdleHandleList& idle_handles = idle_handles_.at(index);
      for (std::unique_ptr<Handle>& handle : idle_handles) {
        if (handle->plan_list_count == 0 && handle->graphs.AreUnreferenced())
          unused_handles.push_back(std::move(handle));
      }
      handle_counts_.at(index) -= std::erase(idle_handles, nullptr);
    }
  }
  for (const auto& handle : unused_handles) DestroyContext(*handle);
  return !unused_handles.empty();
}

LibraryStatistics HandlePool::ReadStatistics() const {
  return {handle_counts_[0],   handle_counts_[1],        handle_counts_[2],
          workspaces_.bytes(), workspaces_.peak_bytes(), guard_.retries()};
}

}  // namespace millpond::internal
