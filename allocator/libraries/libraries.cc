// Implements Libraries over HandlePool.
#include "millpond/libraries.h"

#include "allocator/libraries/handle_pool.h"
#include "allocator/pool/per_device.h"

namespace millpond {

void HandleReturner::operator()(void* handle) const noexcept {
  auto& returned = *static_cast<internal::Handle*>(handle);
  if (internal::IsCudaUsable()) returned.owner.Release(returned);
}

Libraries& Libraries::Default(Device device) {
  return internal::GetOrCreatePerDevice<Libraries>(
      device, [&] { return new Libraries(Pool::Default(device)); });
}

Libraries::Libraries(Pool& pool, const LibraryOptions& options) {
  internal::RequireUsableCuda();
  if (pool.impl_->device().is_host()) {
    throw Error(ErrorCode::kInvalidArgument, "Libraries requires a pool of device memory.");
  }
  handles_ = std::make_unique<internal::HandlePool>(pool, *pool.impl_, options);
}

Libraries::~Libraries() = default;

Lease<cublasContext> Libraries::Cublas(Stream stream) { return handles_->AcquireCublas(stream); }
Lease<cublasLtContext> Libraries::CublasLt(Stream stream) {
  return handles_->AcquireCublasLt(stream);
}
Lease<cudnnContext> Libraries::Cudnn(Stream stream) { return handles_->AcquireCudnn(stream); }

void Libraries::Recover(const GuardedCall& call, int status, const std::function<int()>& invoke) {
  internal::RequireUsableCuda();
  handles_->guard().Recover(call, /*in_capture=*/false, status, invoke);
}

LibraryStatistics Libraries::statistics() const { return handles_->ReadStatistics(); }

}  // namespace millpond
