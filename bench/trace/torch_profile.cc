#include "bench/trace/torch_profile.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "bench/trace/address_log.h"
#include "bench/trace/gpu_selection.h"
#include "bench/trace/profile_events.h"
#include "bench/trace/profile_stacks.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::int64_t kCudaDeviceType = 1;

struct MemoryEvent {
  double time;
  std::size_t thread;
  std::optional<std::uint64_t> address;  // Absent for a failed request.
  std::int64_t bytes;
  std::optional<std::int64_t> allocated_bytes;
  std::optional<std::int64_t> reserved_bytes;
};

class TorchProfileReader {
 public:
  Trace Read(Input& input, std::optional<std::size_t> requested_gpu) && {
    builder_.metadata().format = Format::kTorchProfile;
    if (!ParseProfileEvents(input, [&](const ProfileEvent& event) { AddEvent(event); }))
      builder_.Warn(absl::StrCat("the file is truncated after ", event_count_, " events"));
    if (gpus_.empty()) {
      ThrowInvalidArgument(
          "the profile has no [memory] events on a GPU. Record it with "
          "torch.profiler.profile(profile_memory=True)");
    }
    stacks_.IndexScopes();
    for (auto& [number, events] : gpus_) std::ranges::stable_sort(events, {}, &MemoryEvent::time);
    ConvertEvents(gpus_[SelectGpu(SummarizeGpus(), requested_gpu, builder_)]);
    if (builder_.trace().slot_count == 0)
      ThrowInvalidArgument("the profile has no allocations on this GPU");
    builder_.Warn("a profile does not record streams, so all blocks are replayed on one");
    return std::move(builder_).Finish();
  }

 private:
  void AddEvent(const ProfileEvent& event) {
    ++event_count_;
    const bool is_failure = event.name == "[OutOfMemory]";
    if (is_failure || event.name == "[memory]") {
      if (RequireInRange(event.device_type, "Device Type", 0, INT8_MAX) == kCudaDeviceType)
        AddMemoryEvent(event, is_failure);
    } else {
      stacks_.AddScope(event);
    }
  }

  std::int64_t RequireInRange(std::optional<std::int64_t> value, Text key, std::int64_t min,
                              std::int64_t max) const {
    if (value && *value >= min && *value <= max) return *value;
    ThrowInvalidArgument(absl::StrCat("event ", event_count_, " has no integer ", Quote(key),
                                      " from ", min, " to ", max));
  }

  void AddMemoryEvent(const ProfileEvent& event, bool is_failure) {
    constexpr auto kMaxBytes = static_cast<std::int64_t>(kLargestRequest);
    MemoryEvent memory{event.start_time, stacks_.GetThreadIndex(event), std::nullopt,
                       is_failure ? RequireInRange(event.bytes, "Bytes", 0, INT64_MAX)
                                  : RequireInRange(event.bytes, "Bytes", -kMaxBytes, kMaxBytes)};
    if (memory.bytes == 0) return;
    if (!is_failure) memory.address = RequireInRange(event.address, "Addr", 1, INT64_MAX);
    if (event.allocated_bytes)
      memory.allocated_bytes =
          RequireInRange(event.allocated_bytes, "Total Allocated", 0, kMaxBytes);
    if (event.reserved_bytes)
      memory.reserved_bytes = RequireInRange(event.reserved_bytes, "Total Reserved", 0, kMaxBytes);
    gpus_[RequireInRange(event.device, "Device Id", 0, kMaxGpuCount - 1)].push_back(memory);
  }

  std::map<std::size_t, GpuActivity> SummarizeGpus() const {
    std::map<std::size_t, GpuActivity> activities;
    for (const auto& [number, events] : gpus_) {
      GpuActivity& activity = activities[number] = {.entry_count = events.size()};
      for (const MemoryEvent& event : events) {
        if (!event.address) {
          activity.RecordFailure(event.time);
        } else if (event.bytes > 0) {
          activity.RecordAllocation();
        }
      }
    }
    return activities;
  }

  void ConvertEvents(const std::vector<MemoryEvent>& events) {
    AddressLog log;
    std::optional<std::int64_t> reserved_bytes = events.front().reserved_bytes;
    for (const MemoryEvent& event : events) {
      if (reserved_bytes && event.reserved_bytes && event.reserved_bytes != reserved_bytes) {
        const std::int64_t delta = *event.reserved_bytes - *reserved_bytes;
        delta > 0 ? log.AddReservedBytes(delta) : log.SubtractReservedBytes(-delta);
        reserved_bytes = event.reserved_bytes;
      }
      const std::size_t bytes = std::abs(event.bytes);
      if (!event.address) {
        log.AddFailure(bytes, 0, std::nullopt);
      } else if (event.bytes < 0) {
        log.Free({*event.address, bytes});
      } else {
        log.Alloc(
            {*event.address, bytes, 0, {.stack = stacks_.InternStack(event.thread, event.time)}});
      }
    }
    if (reserved_bytes) log.SetFinalReservedBytes(*reserved_bytes);
    AddInitialBlock(events.front(), log);
    std::move(log).WriteTo(builder_);
  }

  // Blocks that are allocated throughout the profile have no events, but count in its totals.
  void AddInitialBlock(const MemoryEvent& first, AddressLog& log) {
    if (!first.allocated_bytes) return;
    const std::int64_t initial_bytes = *first.allocated_bytes - (first.address ? first.bytes : 0);
    if (const std::size_t bytes =
            log.SetInitialAllocatedBytes(std::max<std::int64_t>(initial_bytes, 0));
        bytes > 0) {
      builder_.Warn(
          FormatSize(bytes) +
          " that was allocated before the profile and never freed is replayed as one block");
    }
  }

  TraceBuilder builder_;
  std::map<std::size_t, std::vector<MemoryEvent>> gpus_;
  ProfileStacks stacks_{builder_};
  std::size_t event_count_ = 0;
};

}  // namespace

Trace ReadTorchProfile(Input& input, std::optional<std::size_t> gpu) {
  try {
    return TorchProfileReader().Read(input, gpu);
  } catch (const Error& error) {
    ThrowInvalidArgument(absl::StrCat(input.path(), ": ", error.what(), "."));
  }
}

}  // namespace millpond::bench
