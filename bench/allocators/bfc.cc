// TensorFlow's BFC allocator, from the library in its wheel.
#include <cuda_runtime_api.h>

#include "bench/allocators/baseline.h"
#include "xla/tsl/framework/bfc_allocator.h"

namespace millpond::bench {
namespace {

class CudaSubAllocator final : public tsl::SubAllocator {
 public:
  CudaSubAllocator() : SubAllocator({}, {}) {}

  void* Alloc(std::size_t /*alignment*/, std::size_t bytes, std::size_t* received_bytes) override {
    void* pointer = nullptr;
    *received_bytes = bytes;
    return cudaMalloc(&pointer, bytes) == cudaSuccess ? pointer : nullptr;
  }
  void Free(void* pointer, std::size_t /*bytes*/) override { cudaFree(pointer); }
  bool SupportsCoalescing() const override { return false; }
};

std::size_t GetMemoryLimit(const Options& options) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  cudaMemGetInfo(&free_bytes, &total_bytes);
  return options.preallocate > 0 ? options.preallocate : options.limit.value_or(free_bytes);
}

class BfcAllocator final : public Allocator {
 public:
  // With allow_retry_on_failure, a failed allocation would block for ten seconds.
  explicit BfcAllocator(const Options& options)
      : bfc_(std::make_unique<CudaSubAllocator>(), GetMemoryLimit(options), "GPU_0_bfc",
             {.allow_growth = options.preallocate == 0,
              .allow_retry_on_failure = false,
              .garbage_collection = options.preallocate == 0}) {
    no_retry_attributes_.retry_on_failure = false;
  }

  void* Allocate(std::size_t bytes, CUstream /*stream*/) override {
    if (bytes == 0) return nullptr;
    if (void* pointer = bfc_.AllocateRaw(256, bytes, no_retry_attributes_)) return pointer;
    ThrowOutOfMemory("Out of memory: BFC found no chunk of " + std::to_string(bytes) + " bytes.");
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream /*stream*/) override {
    if (pointer != nullptr) bfc_.DeallocateRaw(pointer);
  }
  FreeOrdering GetFreeOrdering() const override { return FreeOrdering::kUnordered; }

 private:
  tsl::BFCAllocator bfc_;
  tsl::AllocationAttributes no_retry_attributes_;
};

}  // namespace
}  // namespace millpond::bench

millpond::bench::Allocator* MillpondCreateBaseline(std::string_view /*name*/,
                                                   const millpond::Options& options) {
  return new millpond::bench::BfcAllocator(options);
}
