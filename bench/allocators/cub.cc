// CUB's caching allocator, compiled from the headers in CCCL's wheel.
#include <cuda_runtime.h>

#include <cub/util_allocator.cuh>

#include "bench/allocators/baseline.h"

namespace millpond::bench {
namespace {

// By default CUB caches no block above 2 MiB. With options.limit, it caches up to that many bytes
// in power-of-two bins.
cub::CachingDeviceAllocator* MakeCubAllocator(const Options& options) {
  if (!options.limit) return new cub::CachingDeviceAllocator;
  return new cub::CachingDeviceAllocator(2, 9, cub::CachingDeviceAllocator::INVALID_BIN,
                                         *options.limit);
}

class CubAllocator final : public Allocator {
 public:
  explicit CubAllocator(const Options& options) : cub_(MakeCubAllocator(options)) {
    cudaGetLastError();  // Clears an earlier run's error, which CUB would report as its own.
  }

  void* Allocate(std::size_t bytes, CUstream stream) override {
    void* pointer = nullptr;
    if (bytes == 0 || cub_->DeviceAllocate(&pointer, bytes, stream) == cudaSuccess) return pointer;
    ThrowOutOfMemory("Out of memory: CUB failed to allocate " + std::to_string(bytes) + " bytes.");
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream /*stream*/) override {
    if (pointer != nullptr) cub_->DeviceFree(pointer);
  }
  FreeOrdering GetFreeOrdering() const override { return FreeOrdering::kAllocationStream; }

 private:
  std::unique_ptr<cub::CachingDeviceAllocator> cub_;
};

}  // namespace
}  // namespace millpond::bench

millpond::bench::Allocator* MillpondCreateBaseline(std::string_view /*name*/,
                                                   const millpond::Options& options) {
  return new millpond::bench::CubAllocator(options);
}
