// Adapts a pool to Thrust's allocator interface. Requires Thrust's headers.
#pragma once

#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <limits>

#include "millpond/resource_base.h"

namespace millpond {

/// Use thrust::device_vector<T, ThrustAllocator<T>> for a container, and
/// thrust::cuda::par(ThrustAllocator<char>()) for an algorithm's temporary storage. Its blocks may
/// be used on any stream. Out of memory throws BadAlloc.
template <typename T>
class ThrustAllocator : public thrust::device_malloc_allocator<T>, public ResourceBase {
 public:
  // NOLINTBEGIN(readability-identifier-naming)
  template <typename Other>
  struct rebind {
    using other = ThrustAllocator<Other>;
  };
  using is_always_equal = std::false_type;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  ThrustAllocator() : ThrustAllocator(Pool::Default()) {}
  explicit ThrustAllocator(Pool& pool, Client client = Client("thrust"))
      : ResourceBase(pool, client) {}
  template <typename Other>
  ThrustAllocator(const ThrustAllocator<Other>& other)
      : ResourceBase(other) {}  // NOLINT(google-explicit-constructor)

  thrust::device_ptr<T> allocate(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T))
      throw std::bad_array_new_length();
    return thrust::device_ptr<T>(static_cast<T*>(AllocateOrThrowBadAlloc(
        alignof(T), [&] { return pool().AllocateForAnyStream(count * sizeof(T), client()); })));
  }
  void deallocate(thrust::device_ptr<T> pointer, std::size_t /*count*/) noexcept {
    FreeWithoutThrowing([&] { pool().FreeAfterDevice(pointer.get()); });
  }
  // NOLINTEND(readability-identifier-naming)

  bool operator==(const ThrustAllocator& other) const { return &pool() == &other.pool(); }
  bool operator!=(const ThrustAllocator& other) const { return !(*this == other); }
};

}  // namespace millpond
