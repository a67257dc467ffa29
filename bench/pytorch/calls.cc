// Times PyTorch's C++ interface to whichever allocator is installed. jobs.py compiles it.
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <chrono>
#include <vector>

// Row i allocates sizes[i] bytes into slots[i], or frees that slot if sizes[i] is 0. Returns the
// nanoseconds per row of the fastest pass.
extern "C" [[gnu::visibility("default")]] double TimeCalls(const std::int64_t* slots,
                                                           const std::int64_t* sizes,
                                                           std::int64_t row_count, int pass_count) {
  c10::Allocator& allocator = *c10::cuda::CUDACachingAllocator::get();
  std::chrono::duration<double, std::nano> min_duration = std::chrono::hours(1);
  for (int pass = 0; pass < pass_count; ++pass) {
    std::vector<c10::DataPtr> blocks(*std::max_element(slots, slots + row_count) + 1);
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t row = 0; row < row_count; ++row) {
      if (sizes[row] == 0) {
        blocks[slots[row]].clear();
      } else {
        blocks[slots[row]] = allocator.allocate(sizes[row]);
      }
    }
    min_duration =
        std::min<decltype(min_duration)>(min_duration, std::chrono::steady_clock::now() - start);
  }
  return min_duration.count() / static_cast<double>(row_count);
}
