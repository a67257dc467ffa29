#include "bench/trace/trace.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "allocator/base/errors.h"
#include "millpond/error.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxNameBytes = 64 * kMiB;
constexpr std::size_t kOverheadBytesPerName = 96;
constexpr std::size_t kMaxFailureCount = 100'000;
constexpr std::uint64_t kMinStreamHandle = 1 << 16;

}  // namespace

std::string FormatStreamName(std::uint64_t id) {
  if (id >= GetPerThreadStreamId(0)) {
    return absl::StrFormat("default of thread %d", id - GetPerThreadStreamId(0));
  }
  return id < kMinStreamHandle ? absl::StrFormat("stream %d", id)
                               : absl::StrFormat("stream %#x", id);
}

void ValidateBlock(const SnapshotBlock& block) {
  if (block.requested > block.size) {
    ThrowInvalidArgument(absl::StrFormat("a block of %d bytes cannot hold the %d requested",
                                         block.size, block.requested));
  }
  if (block.address + block.size < block.address) {
    ThrowInvalidArgument(
        absl::StrFormat("the block at %#x overflows the address space", block.address));
  }
}

std::string FormatFailureWarning(std::size_t failure_count, const FailedRequest& last) {
  return absl::StrFormat(
      "requests that ran out of memory are not replayed (%d, the last for %s), except that fit "
      "includes the last if no allocation follows it",
      failure_count, FormatSize(last.bytes));
}

const FailedRequest* FindFinalFailure(const Trace& trace) {
  if (trace.metadata.failures.empty()) return nullptr;
  const FailedRequest& last = trace.metadata.failures.back();
  const bool is_final =
      trace.metadata.is_failed_request_a_row ||
      std::ranges::count(std::span(trace.rows).subspan(last.row), Op::kAlloc, &Row::op) == 0;
  return is_final ? &last : nullptr;
}

Trace TruncateAtFailure(const Trace& trace, const FailedRequest& request) {
  TraceBuilder builder;
  builder.metadata().peak_held_bytes = trace.metadata.peak_held_bytes;
  std::size_t live_bytes = 0;
  for (const Row& row : std::span(trace.rows).first(request.row)) {
    if (row.op == Op::kAlloc) {
      builder.Alloc(row.slot, row.bytes, trace.stream_ids[row.stream]);
      live_bytes += row.bytes;
    } else if (row.op == Op::kFree) {
      builder.Free(row.slot, trace.stream_ids[row.stream]);
      live_bytes -= row.bytes;
    } else if (row.op == Op::kUse) {
      builder.Use(row.slot, trace.stream_ids[row.stream]);
    } else {
      builder.Step();
    }
  }
  builder.Alloc(trace.slot_count, std::min(request.bytes, kLargestRequest - live_bytes),
                request.stream_id);
  Trace truncated = std::move(builder).Finish();
  truncated.warnings = trace.warnings;
  return truncated;
}

void TraceBuilder::AddRow(const Row& row) {
  if (trace_.rows.size() == kMaxRowCount) {
    ThrowInvalidArgument(absl::StrFormat("a trace has at most %d rows", kMaxRowCount));
  }
  trace_.rows.push_back(row);
}

std::uint16_t TraceBuilder::GetStreamIndex(std::uint64_t stream) {
  const std::uint16_t stream_index =
      streams_.try_emplace(stream, streams_.size() % kMaxStreamCount).first->second;
  if (stream_index == trace_.stream_ids.size()) trace_.stream_ids.push_back(stream);
  return stream_index;
}

void TraceBuilder::Alloc(std::uint64_t id, std::size_t bytes, std::uint64_t stream, Label label) {
  if (bytes > kLargestRequest - live_bytes_) {
    ThrowInvalidArgument(
        absl::StrFormat("bytes=%d makes the allocated total exceed the maximum of %s", bytes,
                        FormatSize(kLargestRequest)));
  }
  if (!alloc_rows_.try_emplace(id, trace_.rows.size()).second) {
    ThrowInvalidArgument(absl::StrFormat("block %d is allocated again while it is live", id));
  }
  if (free_slots_.empty()) free_slots_.push_back(trace_.slot_count++);
  AddRow({bytes, free_slots_.back(), GetStreamIndex(stream), Op::kAlloc});
  free_slots_.pop_back();
  live_bytes_ += bytes;
  if (live_bytes_ > trace_.peak_live_bytes) {
    trace_.peak_live_bytes = live_bytes_;
    trace_.peak_row = trace_.rows.size() - 1;
  }
  if (label.client != 0 || label.stack != 0) {
    trace_.labels.resize(trace_.rows.size());
    trace_.labels.back() = label;
  }
}

Row TraceBuilder::AddAccessRow(Op op, std::uint64_t id, std::uint64_t stream) {
  const auto found = alloc_rows_.find(id);
  if (found == alloc_rows_.end()) {
    ThrowInvalidArgument(
        absl::StrFormat("block %d is not live: it was never allocated, or is already freed", id));
  }
  Row& alloc = trace_.rows[found->second];
  const Row row{alloc.bytes, alloc.slot, GetStreamIndex(stream), op};
  if (row.stream != alloc.stream) alloc.is_shared = true;
  if (op == Op::kFree) alloc_rows_.erase(found);
  AddRow(row);
  return row;
}

void TraceBuilder::Use(std::uint64_t id, std::uint64_t stream) {
  AddAccessRow(Op::kUse, id, stream);
}

void TraceBuilder::Free(std::uint64_t id, std::uint64_t stream) {
  const Row row = AddAccessRow(Op::kFree, id, stream);
  free_slots_.push_back(row.slot);
  live_bytes_ -= row.bytes;
}

void TraceBuilder::Step() {
  step_rows_.push_back(trace_.rows.size());
  AddRow({});
}

void TraceBuilder::AddFailure(std::size_t bytes) {
  std::vector<FailedRequest>& failures = trace_.metadata.failures;
  if (++failure_count_ > kMaxFailureCount) failures.pop_back();
  const bool has_stream = !trace_.stream_ids.empty() && !trace_.rows.empty();
  failures.push_back({trace_.rows.size(), std::min(bytes, kLargestRequest),
                      has_stream ? trace_.stream_ids[trace_.rows.back().stream] : 0});
}

void TraceBuilder::AddOverflow(std::size_t bytes) {
  TraceMetadata& metadata = trace_.metadata;
  if (metadata.overflow_count++ == 0) metadata.first_overflow_row = trace_.rows.size();
  metadata.overflow_bytes += std::min(bytes, SIZE_MAX - metadata.overflow_bytes);
}

bool TraceBuilder::HasNameCapacity() const { return name_bytes_ < kMaxNameBytes; }

std::uint32_t TraceBuilder::InternName(absl::string_view text) {
  if (text.empty()) return 0;
  if (const auto found = names_.find(text); found != names_.end()) return found->second;
  if (!HasNameCapacity()) return 0;
  name_bytes_ += text.size() + kOverheadBytesPerName;
  trace_.names.emplace_back(text);
  return names_[text] = trace_.names.size() - 1;
}

std::uint32_t TraceBuilder::InternStack(const std::vector<std::uint32_t>& frames) {
  if (const auto found = stacks_.find(frames); found != stacks_.end()) return found->second;
  if (!HasNameCapacity()) return 0;
  const auto append = [&](std::string* text, std::uint32_t name) {
    text->append(trace_.names[name]);
  };
  return stacks_[frames] = InternName(absl::StrJoin(frames, "\n", append));
}

Trace TraceBuilder::Finish() && {
  if (!HasNameCapacity()) {
    Warn("the trace's client names and stacks exceed " + FormatSize(kMaxNameBytes) +
         ", so later ones are omitted");
  }
  for (const auto& [id, row] : alloc_rows_) {
    trace_.trailing_frees.push_back(trace_.rows[row]);
    trace_.trailing_frees.back().op = Op::kFree;
  }
  std::ranges::sort(trace_.trailing_frees, {}, &Row::slot);
  trace_.stream_count = trace_.stream_ids.size();
  if (streams_.size() > kMaxStreamCount) {
    Warn(absl::StrFormat("the trace's %d streams are mapped onto %d in round-robin order",
                         streams_.size(), kMaxStreamCount));
  }
  if (failure_count_ > 0) Warn(FormatFailureWarning(failure_count_, metadata().failures.back()));
  trace_.second_half_row =
      step_rows_.size() >= 4 ? step_rows_[step_rows_.size() / 2] : trace_.rows.size() / 2;
  return std::move(trace_);
}

}  // namespace millpond::bench
