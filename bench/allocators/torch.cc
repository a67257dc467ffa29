// PyTorch's own allocator, from the libraries in its wheel.
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/Logging.h>
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#endif

#include <array>
#include <vector>

#include "bench/allocators/baseline.h"

// Exported, but declared in no header. libtorch_cuda, which is not loaded, normally calls it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*callback)(DeviceIndex));
}

namespace millpond::bench {
namespace {

// PyTorch's allocator is a process-wide singleton, so the destructor empties it for the next run.
class TorchAllocator final : public Allocator {
 public:
  explicit TorchAllocator(bool is_expandable) {
    FLAGS_caffe2_log_level = 2;  // Suppresses the warning for each failed mapping.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    c10::cuda::CUDACachingAllocator::setAllocatorSettings(
        is_expandable ? "expandable_segments:True" : "expandable_segments:False");
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
    c10::cuda::detail::init_p2p_access_cache(1);
#endif
    native_.init(1);
  }
  ~TorchAllocator() override {
    native_.emptyCache();
    // emptyCache releases an expandable segment whose first mapping failed only after a block has
    // been allocated from it. Each failed attempt may have left such a segment.
    for (CUstream stream : failed_streams_) {
      for (const std::size_t bytes : kSizeOfEachPool) {
        try {
          native_.raw_delete(native_.raw_alloc_with_stream(bytes, stream));
        } catch (const c10::OutOfMemoryError&) {
          // The device is too small for any run.
        }
        native_.emptyCache();
      }
    }
  }

  void* Allocate(std::size_t bytes, CUstream stream) override {
    try {
      return native_.raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError& error) {
      failed_streams_.insert(failed_streams_.end(), kAttemptsPerAllocation, stream);
      ThrowOutOfMemory(error.msg());
    }
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream /*stream*/) override {
    native_.raw_delete(pointer);
  }

  FreeOrdering GetFreeOrdering() const override { return FreeOrdering::kAllocationStream; }
  bool TracksUses() const override { return true; }
  void RecordUse(void* pointer, CUstream stream) override {
    c10::DataPtr data(pointer, pointer, native_.raw_deleter(), {c10::kCUDA, 0});
    native_.recordStream(data, c10::cuda::getStreamFromExternal(stream, 0));
    data.release_context();
  }

 private:
  static constexpr std::size_t kAttemptsPerAllocation = 3;
  static constexpr std::array<std::size_t, 2> kSizeOfEachPool = {1, 2 << 20};

  std::vector<CUstream> failed_streams_;  // One entry for each failed attempt.
  c10::cuda::CUDACachingAllocator::CUDAAllocator& native_ = *c10::cuda::CUDACachingAllocator::get();
};

}  // namespace
}  // namespace millpond::bench

millpond::bench::Allocator* MillpondCreateBaseline(std::string_view name,
                                                   const millpond::Options& /*options*/) {
  return new millpond::bench::TorchAllocator(name == "torch-expandable");
}
