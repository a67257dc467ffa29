#pragma once

// Requires the CUDA runtime, so millpond.h does not include it.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <limits>
#include <string>
#include <type_traits>
#include <utility>

#include "millpond/buffer.h"
#include "millpond/error.h"

namespace millpond {

/// A resizable array of uninitialized elements in a device pool. Every operation is ordered on
/// stream(), and one that throws leaves the array unchanged. The pool and the stream must outlive
/// the array.
template <typename T>
class TypedBuffer {
  static_assert(std::is_trivially_copyable_v<T>, "T must be trivially copyable");

 public:
  TypedBuffer(Pool& pool, std::size_t count, Stream stream)
      : pool_(&pool), storage_(pool, CountBytes(count), stream), size_(count) {}
  /// Allocates from the current device's default pool.
  TypedBuffer(std::size_t count, Stream stream) : TypedBuffer(Pool::Default(), count, stream) {}

  /// `other` becomes empty, and keeps its pool.
  TypedBuffer(TypedBuffer&& other) noexcept
      : pool_(other.pool_),
        storage_(std::move(other.storage_)),
        size_(std::exchange(other.size_, 0)) {}
  TypedBuffer& operator=(TypedBuffer&& other) noexcept {
    pool_ = other.pool_;
    storage_ = std::move(other.storage_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }

  T* data() { return storage_.data<T>(); }
  const T* data() const { return storage_.data<T>(); }
  std::size_t size() const { return size_; }
  std::size_t capacity() const { return storage_.size() / sizeof(T); }
  Stream stream() const { return storage_.stream(); }

  /// Keeps the elements below `count`. If `count` exceeds capacity(), it calls Reserve(count).
  void Resize(std::size_t count) {
    Reserve(count);
    size_ = count;
  }
  /// If `count` exceeds capacity(), moves the elements to a block of exactly that capacity. The
  /// pool's device must be current.
  void Reserve(std::size_t count) {
    if (count > capacity()) Reallocate(count);
  }
  /// Moves the elements to a block of exactly their size. The pool's device must be current.
  void ShrinkToFit() {
    if (size_ < capacity()) Reallocate(size_);
  }

  /// Calls Pool::RecordUse for the present block.
  void RecordUse(Stream stream) { storage_.RecordUse(stream); }

 private:
  static std::size_t CountBytes(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) {
      throw Error(ErrorCode::kInvalidArgument,
                  "count=" + std::to_string(count) + " overflows the size in bytes.");
    }
    return count * sizeof(T);
  }

  void Reallocate(std::size_t count) {
    Buffer new_storage(*pool_, CountBytes(count), stream());
    if (size_ > 0) {
      const cudaError_t status = cudaMemcpyAsync(new_storage.data(), data(), size_ * sizeof(T),
                                                 cudaMemcpyDefault, stream().handle());
      if (status != cudaSuccess) {
        throw Error(ErrorCode::kDriver,
                    std::string("cudaMemcpyAsync failed: ") + cudaGetErrorString(status));
      }
    }
    storage_ = std::move(new_storage);
  }

  Pool* pool_;
  Buffer storage_;
  std::size_t size_;
};

}  // namespace millpond
