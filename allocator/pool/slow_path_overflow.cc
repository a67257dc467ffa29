// The last stage of the slow path.
#include <cstdio>

#include "absl/strings/str_format.h"
#include "allocator/platform/profiler_range.h"
#include "allocator/pool/slow_path.h"

namespace millpond::internal {

void* SlowPath::OverflowToHost() {
  // A graph or a private pool would keep using the slow pages after the peak.
  reclaim_request_.can_overflow = !miss_.is_capturing && !miss_.stream.IsPrivate() &&
                                  !request_.sharing && !memory_.uses_segments();
  if (!reclaim_request_.can_overflow || memory_.GetOptions().host_overflow == 0) return nullptr;
  const ProfilerRange profiler_range(__func__);
  const DriverScope scope(memory_.device().context());
  void* block = memory_.AllocateOverflow(miss_, max_wait_cost_);
  if (block == nullptr && memory_.ReleaseOverflow(/*should_synchronize=*/true)) {
    block = memory_.AllocateOverflow(miss_, max_wait_cost_);
  }
  if (block != nullptr && memory_.TakeOverflowWarning()) {
    absl::FPrintF(stderr,
                  "millpond: GPU %d is out of memory, so host_overflow serves %s from host memory, "
                  "which kernels access about 60 times slower. The statistic overflow_allocations "
                  "counts further requests.\n",
                  memory_.device().device().ordinal(), FormatSize(request_.bytes));
  }
  return block;
}

}  // namespace millpond::internal
