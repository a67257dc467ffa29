#pragma once

#include <cstddef>
#include <utility>

#include "millpond/pool.h"
#include "millpond/stream.h"

namespace millpond {

/// RAII owner of one block, which the destructor frees on the allocating stream. The pool and the
/// stream must outlive the buffer.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Pool& pool, std::size_t bytes, Stream stream)
      : pool_(&pool), data_(pool.Allocate(bytes, stream)), size_(bytes), stream_(stream) {
    // Another thread may destroy the buffer, and its per-thread stream is a different stream.
    if (stream == Stream::PerThread()) RecordUse(stream);
  }
  /// Allocates from the current device's default pool.
  Buffer(std::size_t bytes, Stream stream) : Buffer(Pool::Default(), bytes, stream) {}

  Buffer(Buffer&& other) noexcept { Swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    Swap(other);
    return *this;
  }
  ~Buffer() {
    try {
      if (data_ != nullptr) pool_->FreeWithDeviceFallback(data_, stream_);
    } catch (const Error&) {
      // For example a sticky CUDA error. Call Reset() first to receive the exception.
    }
  }

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }
  std::size_t size() const { return size_; }
  Stream stream() const { return stream_; }

  /// Calls Pool::RecordUse for the block.
  void RecordUse(Stream stream) {
    if (data_ != nullptr) pool_->RecordUse(data_, stream);
  }

  /// Frees the block on stream() and leaves the buffer empty. Unlike the destructor, it throws on
  /// failure.
  void Reset() {
    if (data_ != nullptr) pool_->Free(data_, stream_);
    data_ = nullptr;
    size_ = 0;
  }

  /// Returns the block and leaves the buffer empty. The caller must free it with Pool::Free.
  [[nodiscard]] void* Release() {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

 private:
  void Swap(Buffer& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(stream_, other.stream_);
  }

  Pool* pool_ = nullptr;
  void* data_ = nullptr;
  std::size_t size_ = 0;
  Stream stream_ = Stream::Legacy();
};

}  // namespace millpond
