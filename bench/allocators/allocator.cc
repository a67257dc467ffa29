#include "bench/allocators/allocator.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "bench/allocators/baseline.h"
#include "bench/allocators/baseline_module.h"
#include "bench/testbed/driver.h"
#include "millpond/millpond.h"

namespace millpond::bench {
namespace {

void* CheckAllocation(CUresult result, CUdeviceptr address, std::size_t bytes, const char* call) {
  if (internal::CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, result, call)) {
    return reinterpret_cast<void*>(address);
  }
  throw Error(ErrorCode::kOutOfMemory, absl::StrCat("Out of memory: ", call, " failed to allocate ",
                                                    FormatSize(bytes), "."));
}

class MillpondAllocator final : public Allocator {
 public:
  MillpondAllocator(const Options& options, std::span<const CUstream> attached_streams)
      : pool_(Device(0), options) {
    for (CUstream stream : attached_streams) attachments_.push_back(pool_.Attach(stream));
  }

  void* Allocate(std::size_t bytes, CUstream stream) override {
    return pool_.Allocate(bytes, stream);
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream stream) override {
    pool_.Free(pointer, stream);
  }
  void* TryAllocate(std::size_t bytes, CUstream stream) override {
    return pool_.TryAllocate(bytes, stream);
  }
  Pool* pool() override { return &pool_; }
  bool TracksUses() const override { return true; }
  void RecordUse(void* pointer, CUstream stream) override { pool_.RecordUse(pointer, stream); }

  std::optional<emulator::Counts> ReadCounts() const override {
    const Statistics statistics = pool_.statistics();
    return emulator::Counts{.memory_calls = statistics.memory_calls,
                            .host_syncs = statistics.host_waits,
                            .stream_waits = statistics.stream_waits};
  }

 private:
  Pool pool_;
  std::vector<Registration> attachments_;
};

// Calls cuMemAlloc and cuMemFree, as cudaMalloc and cudaFree do.
class CudaMallocAllocator final : public Allocator {
 public:
  void* Allocate(std::size_t bytes, CUstream /*stream*/) override {
    if (bytes == 0) return nullptr;
    ++counts_.memory_calls;
    CUdeviceptr address = 0;
    const CUresult result = Driver().MemAlloc(&address, bytes);
    return CheckAllocation(result, address, bytes, "cuMemAlloc");
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream /*stream*/) override {
    if (pointer == nullptr) return;
    ++counts_.memory_calls;
    MILLPOND_CUDA(MemFree, AddressOf(pointer));
  }
  std::optional<emulator::Counts> ReadCounts() const override { return counts_; }

 private:
  emulator::Counts counts_;
};

#define MILLPOND_POOL_CALLS(X)    \
  X(MemPoolCreate, 11020)         \
  X(MemPoolDestroy, 11020)        \
  X(MemPoolSetAttribute, 11020)   \
  X(MemAllocFromPoolAsync, 11020) \
  X(MemFreeAsync, 11020)

// Equivalent to cudaMallocAsync, with a release threshold that keeps the cache across
// synchronizations.
class CudaAsyncAllocator final : public Allocator {
 public:
  CudaAsyncAllocator() {
    int supported = 0;
    MILLPOND_CUDA(DeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0);
    if (supported == 0) throw AllocatorUnavailable("cuda-async", "it needs a real GPU");
    Calls& api = calls_;
    MILLPOND_POOL_CALLS(MILLPOND_LOAD_CALL)
    const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    internal::Check(api.MemPoolCreate(&pool_, &properties), "cuMemPoolCreate");
    cuuint64_t threshold = UINT64_MAX;
    internal::Check(api.MemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
                    "cuMemPoolSetAttribute");
  }
  ~CudaAsyncAllocator() override {
    Driver().CtxSynchronize();
    calls_.MemPoolDestroy(pool_);
  }

  void* Allocate(std::size_t bytes, CUstream stream) override {
    if (bytes == 0) return nullptr;
    CUdeviceptr address = 0;
    const CUresult result = calls_.MemAllocFromPoolAsync(&address, bytes, pool_, stream);
    return CheckAllocation(result, address, bytes, "cuMemAllocFromPoolAsync");
  }
  void Free(void* pointer, std::size_t /*bytes*/, CUstream stream) override {
    if (pointer == nullptr) return;
    internal::Check(calls_.MemFreeAsync(AddressOf(pointer), stream), "cuMemFreeAsync");
  }

 private:
  struct Calls {
    MILLPOND_POOL_CALLS(MILLPOND_DECLARE_CALL)
  } calls_;
  CUmemoryPool pool_ = nullptr;
};

struct BaselineInfo {
  std::string_view name;
  const char* library;
  bool supports_limit = false;
  bool supports_preallocate = false;
};
constexpr std::array<BaselineInfo, 5> kBaselines = {{{"torch", "torch"},
                                                     {"torch-expandable", "torch"},
                                                     {"rmm", "rmm", true, true},
                                                     {"tf-bfc", "bfc", true, true},
                                                     {"cub", "cub", true}}};

std::unique_ptr<Allocator> MakeBaseline(const BaselineInfo& baseline, const Options& options) {
  const std::string name(baseline.name);
  if (options != Options{.limit = baseline.supports_limit ? options.limit : std::nullopt,
                         .preallocate = baseline.supports_preallocate ? options.preallocate : 0}) {
    ThrowInvalidArgument(name + (baseline.supports_preallocate
                                     ? " supports only the options preallocate and limit."
                                 : baseline.supports_limit ? " supports only the option limit."
                                                           : " has no options."));
  }
  // TensorFlow reads these when its library loads, and otherwise logs to stderr.
  setenv("TF_CPP_MIN_LOG_LEVEL", "2", /*replace=*/0);
  setenv("TF_ENABLE_ONEDNN_OPTS", "0", /*replace=*/0);
  void* library = LoadBaselineModule(baseline.name, baseline.library);
  const auto create_baseline =
      reinterpret_cast<decltype(&MillpondCreateBaseline)>(dlsym(library, "MillpondCreateBaseline"));
  return std::unique_ptr<Allocator>(create_baseline(baseline.name, options));
}

}  // namespace

std::unique_ptr<Allocator> MakeAllocator(const AllocatorConfig& allocator_config,
                                         std::span<const CUstream> streams) {
  if (allocator_config.name == "millpond") {
    return std::make_unique<MillpondAllocator>(
        Options::FromEnvironment().With(allocator_config.options),
        allocator_config.should_attach_streams ? streams : streams.first(0));
  }
  if (const auto* baseline =
          std::ranges::find(kBaselines, allocator_config.name, &BaselineInfo::name);
      baseline != kBaselines.end()) {
    return MakeBaseline(*baseline, Options().With(allocator_config.options));
  }
  if (!allocator_config.options.empty())
    ThrowInvalidArgument(allocator_config.name + " has no options.");
  if (allocator_config.name == "cuda-malloc") return std::make_unique<CudaMallocAllocator>();
  if (allocator_config.name == "cuda-async") return std::make_unique<CudaAsyncAllocator>();
  ThrowInvalidArgument("Unknown allocator: " + allocator_config.name + ".");
}

std::optional<std::string> GetUnavailableReason(std::string_view name) {
  try {
    if (name != "millpond") MakeAllocator({std::string(name)}, {});
    return std::nullopt;
  } catch (const AllocatorUnavailable& error) {
    return error.reason();
  }
}

bool IsAvailable(std::string_view name) { return !GetUnavailableReason(name); }

}  // namespace millpond::bench
