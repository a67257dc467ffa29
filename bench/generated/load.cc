#include "bench/generated/load.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace millpond::bench {

Trace ConvertToTrace(const Load& load) {
  std::vector<std::tuple<double, bool, std::size_t>> calls;  // Time, whether a free, block index.
  for (std::size_t i = 0; i < load.size(); ++i) {
    const LoadBlock& block = load[i];
    calls.emplace_back(block.allocation_time, false, i);
    if (block.free_time != kNeverFreed) {
      calls.emplace_back(std::max(block.free_time, block.allocation_time), true, i);
    }
  }
  std::ranges::sort(calls);
  TraceBuilder builder;
  for (const auto& [time, is_free, index] : calls) {
    if (is_free) {
      builder.Free(index, load[index].stream);
    } else {
      builder.Alloc(index, load[index].bytes, load[index].stream);
    }
  }
  return std::move(builder).Finish();
}

}  // namespace millpond::bench
