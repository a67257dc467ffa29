#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "millpond/pool.h"

namespace millpond {

/// A partition of a pool, equivalent to PyTorch's graph-private pools. A block freed in it stays
/// mapped, and is reused only by its own later requests on the same stream, inside or outside a
/// graph capture. It counts toward the pool's limits. Free its blocks with Pool::Free(pointer). Its
/// streams must be on the pool's device, and must exist for as long as it receives requests.
class MILLPOND_EXPORT PrivatePool {
 public:
  /// `pool` must outlive this object.
  explicit PrivatePool(Pool& pool);
  PrivatePool(const PrivatePool&) = delete;
  PrivatePool& operator=(const PrivatePool&) = delete;
  /// Destroy it only after the last launch of its graphs. Its allocated blocks stay valid. Its free
  /// memory returns to the pool after a later device synchronization, for example in EmptyCache or
  /// before a request would fail.
  ~PrivatePool();

  [[nodiscard]] void* Allocate(std::size_t bytes, Stream stream);
  /// Allocates the free range of `bytes` at `pointer`, for example the output of a graph that is
  /// replayed. Throws kInvalidPointer unless the whole range is free and immediately reusable on
  /// `stream`.
  void AllocateAt(void* pointer, std::size_t bytes, Stream stream);

  /// Its value of BlockInfo::private_pool. Never 0.
  std::uint64_t id() const;
  /// The total size of its free blocks.
  std::size_t cached_bytes() const;

 private:
  internal::PoolImpl& impl_;
  std::shared_ptr<internal::GraphPoolState> state_;
};

}  // namespace millpond
