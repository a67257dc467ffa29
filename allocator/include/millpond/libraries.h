#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "millpond/guard.h"
#include "millpond/pool.h"

// The pointee types of cublasHandle_t, cublasLtHandle_t and cudnnHandle_t.
struct cublasContext;
struct cublasLtContext;
struct cudnnContext;

namespace millpond {
namespace internal {
class HandlePool;
struct Handle;
}  // namespace internal

/// The deleter of a Lease: returns the handle for reuse.
struct MILLPOND_EXPORT HandleReturner {
  void operator()(void* handle) const noexcept;
};

/// An allocator for workspaces. Implement it to use a runtime's own allocator instead of the pool.
class MILLPOND_EXPORT WorkspaceSource {
 public:
  virtual void* Allocate(std::size_t bytes, Stream stream) = 0;
  /// Returns null if the allocation would have to wait or reclaim memory.
  virtual void* TryAllocate(std::size_t bytes, Stream stream) = 0;
  virtual void Free(void* pointer, std::size_t bytes, Stream stream) noexcept = 0;

 protected:
  ~WorkspaceSource() = default;
};

/// RAII owner of scratch memory. Work enqueued on its stream during its lifetime may use it.
class Workspace {
 public:
  Workspace() = default;
  Workspace(WorkspaceSource& source, void* data, std::size_t bytes, Stream stream)
      : data_(data, Deleter{&source, bytes, stream}) {}

  void* data() const { return data_.get(); }
  std::size_t size() const { return data_ != nullptr ? data_.get_deleter().bytes : 0; }

 private:
  struct Deleter {
    void operator()(void* data) const { source->Free(data, bytes, stream); }
    WorkspaceSource* source;
    std::size_t bytes;
    Stream stream;
  };
  std::unique_ptr<void, Deleter> data_{nullptr, Deleter{nullptr, 0, Stream::Legacy()}};
};

#if __has_cpp_attribute(clang::lifetimebound)
#define MILLPOND_LIFETIME_BOUND [[clang::lifetimebound]]
#else
#define MILLPOND_LIFETIME_BOUND
#endif

/// Exclusive use of a library handle by one thread. It converts to the raw handle, which is valid
/// until the lease is destroyed. Destroy the lease any time after enqueuing the work, and before
/// destroying the stream. The workspace is detached from the handle before it is freed.
template <typename Context>
class [[nodiscard]] Lease {
 public:
  Context* get() const MILLPOND_LIFETIME_BOUND { return context_; }
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator Context*() const MILLPOND_LIFETIME_BOUND { return context_; }
  /// For cuBLAS, it is already set on the handle. For cuBLASLt, pass it to each call. Empty for
  /// cuDNN.
  const Workspace& workspace() const& { return workspace_; }
  /// A temporary lease frees its workspace immediately. Store the lease in a variable.
  const Workspace& workspace() const&& = delete;

 private:
  friend class internal::HandlePool;
  Lease() = default;

  Workspace workspace_;  // Destroyed after the handle is returned.
  std::unique_ptr<internal::Handle, HandleReturner> handle_;
  Context* context_ = nullptr;
};

struct LibraryOptions {
  /// The workspace size of cuBLAS and cuBLASLt leases, in bytes. The default is NVIDIA's
  /// recommendation: 32 MiB on Hopper and later, and 4 MiB on earlier GPUs.
  std::optional<std::size_t> blas_workspace = std::nullopt;
  WorkspaceSource* workspaces = nullptr;  ///< If null, workspaces come from the pool.
};

struct LibraryStatistics {
  std::size_t cublas_handles = 0;
  std::size_t cublas_lt_handles = 0;
  std::size_t cudnn_handles = 0;
  /// Included in the pool's Statistics::live_bytes.
  std::size_t workspace_bytes = 0;
  std::size_t peak_workspace_bytes = 0;
  std::uint64_t retries = 0;  ///< Guarded calls that were retried after reclaiming memory.
};

/// Pools cuBLAS, cuBLASLt and cuDNN handles for a pool's device, and retries library calls that run
/// out of memory. Each library is loaded on first use. Thread-safe. The pool must outlive this
/// object, which must outlive its leases.
class MILLPOND_EXPORT Libraries {
 public:
  /// Returns the process-wide instance over the default pool of `device`.
  static Libraries& Default(Device device = Device::Current());

  explicit Libraries(Pool& pool, const LibraryOptions& options = {});
  Libraries(const Libraries&) = delete;
  Libraries& operator=(const Libraries&) = delete;
  ~Libraries();

  /// Each leases an idle handle, or creates one. A cuBLAS handle has `stream`, its workspace and
  /// the default pointer and math modes set. A cuDNN handle has `stream` set.
  Lease<cublasContext> Cublas(Stream stream);
  Lease<cublasLtContext> CublasLt(Stream stream);
  Lease<cudnnContext> Cudnn(Stream stream);

  /// Calls `invoke`, which returns a library's status code. If the status indicates a lack of GPU
  /// memory, reclaims memory and calls it again. Throws OutOfMemory if nothing more can be
  /// reclaimed, kDeviceFault after a sticky CUDA error, kNoLibrary for a version mismatch, and
  /// kLibrary for any other failure.
  template <typename Call>
  void Guard(const GuardedCall& call, const Call& invoke) {
    if (const int status = static_cast<int>(invoke()); status != 0) {
      Recover(call, status, [&] { return static_cast<int>(invoke()); });
    }
  }

  LibraryStatistics statistics() const;

 private:
  friend class Convolutions;
  void Recover(const GuardedCall& call, int status, const std::function<int()>& invoke);

  std::unique_ptr<internal::HandlePool> handles_;
};

}  // namespace millpond
