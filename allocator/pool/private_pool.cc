#include "millpond/private_pool.h"

#include <atomic>

#include "allocator/base/errors.h"
#include "allocator/pool/pool_impl.h"

namespace millpond {

PrivatePool::PrivatePool(Pool& pool)
    : impl_(*pool.impl_), state_(std::make_shared<internal::GraphPoolState>()) {
  if (impl_.device().is_host()) ThrowInvalidArgument("Only device memory can have a private pool.");
  static std::atomic<std::uint64_t> latest_id = 0;
  state_->private_id = ++latest_id;
  ++state_->announcement_count;
  impl_.device().captures().CountPrivatePool(+1);
}

PrivatePool::~PrivatePool() {
  impl_.device().captures().CountPrivatePool(-1);
  --state_->announcement_count;
}

void* PrivatePool::Allocate(std::size_t bytes, Stream stream) {
  return impl_.Allocate({.bytes = bytes, .stream = stream.handle(), .private_pool = &state_});
}

void PrivatePool::AllocateAt(void* pointer, std::size_t bytes, Stream stream) {
  impl_.Allocate(
      {.bytes = bytes, .stream = stream.handle(), .private_pool = &state_, .address = pointer});
}

std::uint64_t PrivatePool::id() const { return state_->private_id; }

std::size_t PrivatePool::cached_bytes() const {
  internal::RequireNotForkedChild();
  return impl_.cache().CountFreeBytes(*state_);
}

}  // namespace millpond
