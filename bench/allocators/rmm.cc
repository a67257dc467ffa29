// RMM's own pool, compiled from the headers in its wheel.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "bench/allocators/baseline.h"
#include "millpond/size.h"

// librmm.so calls a statically linked CUDA runtime, which cannot initialize on the emulator. This
// definition overrides it and calls the shared runtime, as the pool's headers do.
rmm::cuda_device_id rmm::get_current_cuda_device() {
  int device = 0;
  cudaGetDevice(&device);
  return cuda_device_id(device);
}

namespace millpond::bench {
namespace {

std::size_t AlignDown(std::size_t bytes) { return bytes / kAlignment * kAlignment; }

class RmmAllocator final : public Allocator {
 public:
  explicit RmmAllocator(const Options& options)
      : pool_(&upstream_, AlignDown(options.preallocate),
              options.limit ? std::optional(AlignDown(*options.limit)) : std::nullopt) {}

  void* Allocate(std::size_t bytes, CUstream stream) override {
    try {
      return pool_.allocate(rmm::cuda_stream_view(stream), bytes);
    } catch (const std::bad_alloc& error) {
      ThrowOutOfMemory(error.what());
    }
  }
  void Free(void* pointer, std::size_t bytes, CUstream stream) override {
    pool_.deallocate(rmm::cuda_stream_view(stream), pointer, bytes);
  }

 private:
  rmm::mr::cuda_memory_resource upstream_;
  rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource> pool_;
};

}  // namespace
}  // namespace millpond::bench

millpond::bench::Allocator* MillpondCreateBaseline(std::string_view /*name*/,
                                                   const millpond::Options& options) {
  try {
    return new millpond::bench::RmmAllocator(options);
  } catch (const std::bad_alloc& error) {
    millpond::bench::ThrowOutOfMemory(error.what());
  }
}
