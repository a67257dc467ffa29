#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "bench/testbed/testbed.h"
#include "millpond/error.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr const char* kKernelsPtx =
#include "kernels.ptx.inc"
    ;
constexpr unsigned kThreadsPerBlock = 256;
constexpr std::size_t kMaxGridSize = 2048;
constexpr std::uint64_t kStallNanoseconds = 50'000'000;

class RealTestbed final : public Testbed {
 public:
  explicit RealTestbed(std::optional<std::size_t> capacity)
      : Testbed([](bool /*counts*/) { return true; }) {
    MILLPOND_CUDA(ModuleLoadData, &module_, kKernelsPtx);
    MILLPOND_CUDA(ModuleGetFunction, &access_kernel_, module_, "touch");
    MILLPOND_CUDA(ModuleGetFunction, &stall_kernel_, module_, "stall");
    MILLPOND_CUDA(MemAlloc, &error_counter_, sizeof(std::uint64_t));
    // The first launch allocates device memory, which must not be attributed to the allocator.
    LaunchAccessKernel({}, CU_STREAM_LEGACY, 0);
    StallStream(CU_STREAM_LEGACY);
    ClearErrors();
    if (const std::size_t free_bytes = GetFreeBytes(); capacity > free_bytes) {
      throw Error(ErrorCode::kOutOfMemory, "capacity=" + FormatSize(*capacity) +
                                               " exceeds the GPU's free memory of " +
                                               FormatSize(free_bytes) + ".");
    } else if (capacity && *capacity < free_bytes) {
      MILLPOND_CUDA(MemAlloc, &capacity_filler_, free_bytes - *capacity);
    }
    min_free_bytes_ = initial_free_bytes_ = GetFreeBytes();
  }

  ~RealTestbed() override {
    Driver().CtxSynchronize();
    if (capacity_filler_ != 0) Driver().MemFree(capacity_filler_);
    Driver().MemFree(error_counter_);
    Driver().ModuleUnload(module_);
  }

  void ReadBlock(const Block& block, CUstream stream) override {
    LaunchAccessKernel(block, stream, error_counter_);
  }
  void EndBlock(const Block& /*block*/) override {}

  void StallStream(CUstream stream) override {
    std::uint64_t nanoseconds = kStallNanoseconds;
    void* argument = &nanoseconds;
    MILLPOND_CUDA(LaunchKernel, stall_kernel_, 1, 1, 1, 1, 1, 1, 0, stream, &argument, nullptr);
  }

  std::atomic<std::uint64_t>& clock() override { return unused_clock_; }
  std::size_t GetPeakHeldBytes() override { return initial_free_bytes_ - min_free_bytes_; }
  std::optional<emulator::Counts> ReadCounts() override { return std::nullopt; }

  ViolationSummary TakeViolations() override {
    Synchronize();
    ViolationSummary summary;
    MILLPOND_CUDA(MemcpyDtoHAsync, &summary.count, error_counter_, sizeof summary.count, nullptr);
    ClearErrors();
    if (summary.count > 0) {
      summary.examples = {absl::StrCat("kernels found ", summary.count, " bytes overwritten")};
    }
    return summary;
  }

 private:
  static std::size_t GetFreeBytes() { return internal::Context::ReadMemory().free; }

  void ClearErrors() {
    MILLPOND_CUDA(MemsetD8Async, error_counter_, 0, sizeof(std::uint64_t), nullptr);
    Synchronize();
  }

  void WriteBlock(const Block& block, CUstream stream) override {
    LaunchAccessKernel(block, stream, 0);
    const internal::DriverScope scope(context());
    min_free_bytes_ = std::min(min_free_bytes_.load(), GetFreeBytes());
  }

  void LaunchAccessKernel(Block block, CUstream stream, CUdeviceptr error_counter) {
    std::uint32_t tag = block.tag;
    std::array<void*, 4> arguments = {&block.pointer, &block.bytes, &tag, &error_counter};
    const std::size_t grid_size =
        std::min(block.bytes / kAlignment / kThreadsPerBlock + 1, kMaxGridSize);
    MILLPOND_CUDA(LaunchKernel, access_kernel_, grid_size, 1, 1, kThreadsPerBlock, 1, 1, 0, stream,
                  arguments.data(), nullptr);
  }

  CUmodule module_ = nullptr;
  CUfunction access_kernel_ = nullptr;
  CUfunction stall_kernel_ = nullptr;
  CUdeviceptr error_counter_ = 0;
  CUdeviceptr capacity_filler_ = 0;
  std::size_t initial_free_bytes_ = 0;
  std::atomic<std::size_t> min_free_bytes_ = 0;
  std::atomic<std::uint64_t> unused_clock_ = 0;
};

}  // namespace

std::unique_ptr<Testbed> Testbed::CreateReal(std::optional<std::size_t> capacity) {
  return std::make_unique<RealTestbed>(capacity);
}

}  // namespace millpond::bench
