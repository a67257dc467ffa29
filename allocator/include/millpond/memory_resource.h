// Adapts a pool to the memory resource interface of CCCL and RMM. Requires CCCL's headers.
#pragma once

#include <cuda/memory_resource>
#include <cuda/stream_ref>

#include "millpond/resource_base.h"

namespace millpond {

/// Pass it to rmm::mr::set_current_device_resource, or to any CCCL API that takes a resource.
/// Blocks from the overloads without a stream may be used on any stream. Out of memory throws
/// BadAlloc.
// NOLINTBEGIN(readability-identifier-naming)
class MemoryResource : public ResourceBase {
 public:
  explicit MemoryResource(Pool& pool = Pool::Default(), Client client = Client("cccl"))
      : ResourceBase(pool, client) {}

  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = kAlignment) {
    return AllocateOrThrowBadAlloc(alignment,
                                   [&] { return pool().Allocate(bytes, stream.get(), client()); });
  }
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = kAlignment) noexcept {
    FreeWithoutThrowing([&] { pool().FreeWithDeviceFallback(pointer, stream.get()); });
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment = kAlignment) {
    return AllocateOrThrowBadAlloc(alignment,
                                   [&] { return pool().AllocateForAnyStream(bytes, client()); });
  }
  void deallocate_sync(void* pointer, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = kAlignment) noexcept {
    FreeWithoutThrowing([&] { pool().FreeAfterDevice(pointer); });
  }

  /// The same four functions under their CCCL 3.0 names.
  void* allocate_async(std::size_t bytes, std::size_t alignment, cuda::stream_ref stream) {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) noexcept {
    deallocate(stream, pointer, bytes, alignment);
  }
  void* allocate(std::size_t bytes, std::size_t alignment) {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }

  friend bool operator==(const MemoryResource& a, const MemoryResource& b) {
    return &a.pool() == &b.pool();
  }
#if CCCL_VERSION >= 3001000 || defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
  friend constexpr void get_property(const MemoryResource& /*resource*/,
                                     cuda::mr::device_accessible /*property*/) noexcept {}
#endif
};
// NOLINTEND(readability-identifier-naming)

}  // namespace millpond
