#include "bench/trace/torch_snapshot.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "bench/trace/address_log.h"
#include "bench/trace/gpu_selection.h"
#include "bench/trace/pickle.h"
#include "bench/trace/torch_stacks.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

using Kind = Pickle::Kind;
using Value = Pickle::Value;

constexpr std::size_t kMaxClientLength = 200;

class TorchSnapshotReader {
 public:
  explicit TorchSnapshotReader(Input& input) : pickle_(input) {}

  Trace Read(std::optional<std::size_t> requested_gpu) && {
    builder_.metadata().format = Format::kTorchSnapshot;
    GroupByGpu();
    const GpuRecords& gpu = gpus_[SelectGpu(SummarizeGpus(), requested_gpu, builder_)];
    ReadHistory(gpu.history);
    for (const Value segment : gpu.segments) ReadSegment(segment);
    // With no segments, the final reserved size is known only if the history records their release.
    if (!gpu.segments.empty() || has_released_segment_) log_.SetFinalReservedBytes(reserved_bytes_);
    std::move(log_).WriteTo(builder_);
    if (builder_.trace().slot_count == 0)
      ThrowInvalidArgument("the snapshot has no live blocks and no allocations");
    if (gpu.history.empty()) {
      builder_.Warn(
          "the snapshot has no history, only the blocks allocated when it was taken. Call "
          "torch.cuda.memory._record_memory_history() before the workload");
    }
    return std::move(builder_).Finish();
  }

 private:
  struct GpuRecords {
    std::span<const Value> history;
    std::vector<Value> segments;
  };

  std::uint64_t GetNumber(Value record, const char* description, Text key,
                          std::optional<std::uint64_t> default_value = std::nullopt) const {
    if (record.kind != Kind::kDict)
      ThrowInvalidArgument(absl::StrFormat("%s is not a dict", description));
    const Value value = pickle_.Find(record, key);
    if (value.kind == Kind::kInteger && value.number >= 0) return value.number;
    if (value.kind != Kind::kNone) {
      ThrowInvalidArgument(absl::StrFormat("the %s of %s is not an unsigned integer in range",
                                           Quote(key), description));
    }
    if (!default_value)
      ThrowInvalidArgument(absl::StrFormat("%s has no %s", description, Quote(key)));
    return *default_value;
  }

  Text GetString(Value record, const char* description, Text key) const {
    const Value value = pickle_.Find(record, key);
    if (value.kind != Kind::kText)
      ThrowInvalidArgument(absl::StrFormat("%s has no %s", description, Quote(key)));
    return pickle_.GetText(value);
  }

  std::span<const Value> GetList(Value value, const char* description) {
    if (value.kind != Kind::kList && value.kind != Kind::kNone) {
      ThrowInvalidArgument(absl::StrFormat("%s is not a list", description));
    }
    return pickle_.GetItems(value);
  }

  GpuRecords& GetGpuRecords(std::size_t number) {
    if (number >= kMaxGpuCount)
      ThrowInvalidArgument(absl::StrFormat("a snapshot has at most %d GPUs", kMaxGpuCount));
    return gpus_[number];
  }

  void GroupByGpu() {
    const Value root = pickle_.root();
    // torch.cuda.memory_snapshot() returns only the list of segments.
    const Value segments = root.kind == Kind::kList ? root : pickle_.Find(root, "segments");
    const Value histories = pickle_.Find(root, "device_traces");
    if (segments.kind == Kind::kNone && histories.kind == Kind::kNone) {
      ThrowInvalidArgument(
          "this pickle is not a PyTorch memory snapshot: it has no 'segments' or 'device_traces'");
    }
    for (const Value segment : GetList(segments, "'segments'")) {
      GetGpuRecords(GetNumber(segment, "a segment", "device", 0)).segments.push_back(segment);
    }
    std::size_t gpu_index = 0;
    for (const Value list : GetList(histories, "'device_traces'")) {
      if (const auto history = GetList(list, "a device's trace"); !history.empty()) {
        GetGpuRecords(gpu_index).history = history;
      }
      ++gpu_index;
    }
  }

  std::map<std::size_t, GpuActivity> SummarizeGpus() const {
    if (gpus_.empty())
      ThrowInvalidArgument("the snapshot is empty: PyTorch reserved no GPU memory");
    std::map<std::size_t, GpuActivity> activities;
    for (const auto& [number, records] : gpus_) {
      GpuActivity& activity = activities[number] = {.entry_count = records.history.size(),
                                                    .segment_count = records.segments.size()};
      for (const Value entry : records.history) {
        const Text action = pickle_.GetText(pickle_.Find(entry, "action"));
        if (action == "alloc") activity.RecordAllocation();
        if (action != "oom") continue;
        const Value time = pickle_.Find(entry, "time_us");
        activity.RecordFailure(time.kind == Kind::kInteger ? static_cast<double>(time.number) : 0);
      }
    }
    return activities;
  }

  Label GetLabel(Value record) {
    const Text metadata = pickle_.GetText(pickle_.Find(record, "user_metadata"));
    return {builder_.InternName(metadata.substr(0, kMaxClientLength)),
            stacks_.InternName(pickle_.Find(record, "frames"))};
  }

  void ReadHistory(std::span<const Value> history) {
    constexpr const char* kDescription = "a trace entry";
    // Other streams may use a block between free_requested and free_completed. A recording can omit
    // either action.
    const bool has_completions = std::ranges::any_of(history, [&](Value entry) {
      return GetString(entry, kDescription, "action") == "free_completed";
    });
    const Text free_action = has_completions ? "free_completed" : "free_requested";

    for (const Value entry : history) {
      const Text action = GetString(entry, kDescription, "action");
      const auto size = [&] { return GetNumber(entry, kDescription, "size"); };
      const auto stream = [&] { return GetNumber(entry, kDescription, "stream", 0); };
      if (action == "alloc") {
        log_.Alloc({GetNumber(entry, kDescription, "addr"), size(), stream(), GetLabel(entry)});
      } else if (action == free_action || action == "free") {
        log_.Free({GetNumber(entry, kDescription, "addr"), size(), stream()});
      } else if (action == "segment_alloc" || action == "segment_map") {
        log_.AddReservedBytes(size());
      } else if (action == "segment_free" || action == "segment_unmap") {
        log_.SubtractReservedBytes(size());
        has_released_segment_ = true;
      } else if (action == "oom") {
        const bool has_free = pickle_.Find(entry, "device_free").kind != Kind::kNone;
        log_.AddFailure(
            size(), stream(),
            has_free ? std::optional(GetNumber(entry, kDescription, "device_free")) : std::nullopt);
      }
    }
  }

  void ReadSegment(Value segment) {
    const std::uint64_t stream = GetNumber(segment, "a segment", "stream", 0);
    std::uint64_t address = GetNumber(segment, "a segment", "address");
    std::size_t block_bytes = 0;
    for (const Value record : GetList(pickle_.Find(segment, "blocks"), "a segment's 'blocks'")) {
      const SnapshotBlock block = ReadBlock(record, address, stream);
      ValidateBlock(block);
      address = block.address + block.size;
      block_bytes += block.size;
      if (block_bytes > kLargestRequest)
        ThrowInvalidArgument("a segment exceeds " + FormatSize(kLargestRequest));
      builder_.metadata().blocks.push_back(block);
      if (block.state == BlockState::kCached) continue;
      log_.AddFinalBlock({block.address, block.requested, stream, block.label},
                         /*is_freed=*/block.state == BlockState::kPending);
    }
    reserved_bytes_ += std::max(GetNumber(segment, "a segment", "total_size", 0), block_bytes);
    if (reserved_bytes_ > kLargestRequest) {
      ThrowInvalidArgument("the segments add up to more than " + FormatSize(kLargestRequest));
    }
  }

  SnapshotBlock ReadBlock(Value record, std::uint64_t next_address, std::uint64_t stream) {
    SnapshotBlock block{.address = GetNumber(record, "a block", "address", next_address),
                        .size = GetNumber(record, "a block", "size"),
                        .stream_id = stream};
    const Text state = GetString(record, "a block", "state");
    if (state == "inactive") return block;
    // PyTorch's documentation and its implementation use different names for this state.
    const bool is_pending = state == "active_awaiting_free" || state == "active_pending_free";
    if (!is_pending && state != "active_allocated")
      ThrowInvalidArgument("a block's state is " + Quote(state));
    block.state = is_pending ? BlockState::kPending : BlockState::kLive;
    block.requested = GetNumber(record, "a block", "requested_size", block.size);
    block.label = GetLabel(record);
    return block;
  }

  Pickle pickle_;
  TraceBuilder builder_;
  TorchStacks stacks_{pickle_, builder_};
  AddressLog log_;
  std::map<std::size_t, GpuRecords> gpus_;
  std::size_t reserved_bytes_ = 0;
  bool has_released_segment_ = false;
};

}  // namespace

Trace ReadTorchSnapshot(Input& input, std::optional<std::size_t> gpu) {
  try {
    return TorchSnapshotReader(input).Read(gpu);
  } catch (const Error& error) {
    ThrowInvalidArgument(absl::StrFormat("%s: %s.", input.path(), error.what()));
  }
}

}  // namespace millpond::bench
