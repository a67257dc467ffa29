#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "bench/trace/metadata.h"

namespace millpond::bench {

inline constexpr std::size_t kMaxRowCount = 100'000'000;
// A replay uses at most this many. Further streams of a file reuse them in round-robin order.
inline constexpr std::size_t kMaxStreamCount = 4096;
// A reader keeps the innermost frames of a stack.
inline constexpr std::size_t kMaxFrameCount = 64;

enum class Op : std::uint8_t { kAlloc, kFree, kUse, kStep };

struct Row {
  std::size_t bytes = 0;   // The block's size, whatever the op.
  std::uint32_t slot = 0;  // Identifies the block while it is allocated. Reused after its free.
  std::uint16_t stream = 0;
  Op op = Op::kStep;
  bool is_shared = false;  // For kAlloc: a later row uses or frees the block on another stream.
};

// A validated workload, with dense slot and stream indices.
struct Trace {
  std::vector<Row> rows;
  std::vector<Row> trailing_frees;  // A free for each block that is live at the end.
  std::size_t slot_count = 0;
  std::size_t stream_count = 0;
  std::size_t peak_live_bytes = 0;
  // The row of the middle step, or the middle row if there are fewer than four steps.
  std::size_t second_half_row = 0;
  std::size_t peak_row = 0;  // The first row after which peak_live_bytes are allocated.

  std::vector<std::uint64_t> stream_ids;  // Each stream's id in the input file.
  std::vector<std::string> names = {""};  // Interned client names and stacks.
  std::vector<Label> labels;              // Indexed by row, up to the last labeled row.
  TraceMetadata metadata;
  std::vector<std::string> warnings;  // Input that the reader ignored or repaired.

  Label GetLabel(std::size_t row) const { return row < labels.size() ? labels[row] : Label{}; }
};

// The per-thread default stream has one handle in all threads, so its id is built from `thread`.
constexpr std::uint64_t GetPerThreadStreamId(std::uint64_t thread) { return thread | 1ULL << 63; }
std::string FormatStreamName(std::uint64_t id);

// Throws Error (kInvalidArgument) if requested > size, or if address + size overflows.
void ValidateBlock(const SnapshotBlock& block);

std::string FormatFailureWarning(std::size_t failure_count, const FailedRequest& last);
// The last failed request, unless the job recovered from it and allocated again. Otherwise null.
const FailedRequest* FindFinalFailure(const Trace& trace);
// The rows before `request`, followed by that request as an allocation.
Trace TruncateAtFailure(const Trace& trace, const FailedRequest& request);

// Each method throws Error (kInvalidArgument) for an invalid row.
class TraceBuilder {
 public:
  void Alloc(std::uint64_t id, std::size_t bytes, std::uint64_t stream, Label label = {});
  void Use(std::uint64_t id, std::uint64_t stream);
  void Free(std::uint64_t id, std::uint64_t stream);
  void Step();
  // A request that failed, on the stream of the latest row.
  void AddFailure(std::size_t bytes);
  // The latest allocation, of `bytes`, was in host-backed pages.
  void AddOverflow(std::size_t bytes);

  // Returns the index of `text` in Trace::names, or 0 if it is empty or the table is full.
  std::uint32_t InternName(absl::string_view text);
  // Interns the interned names `frames`, innermost first, as one name with a line for each.
  std::uint32_t InternStack(const std::vector<std::uint32_t>& frames);
  void Warn(std::string warning) { trace_.warnings.push_back(std::move(warning)); }
  TraceMetadata& metadata() { return trace_.metadata; }
  const Trace& trace() const { return trace_; }

  Trace Finish() &&;

 private:
  bool HasNameCapacity() const;
  void AddRow(const Row& row);
  Row AddAccessRow(Op op, std::uint64_t id, std::uint64_t stream);
  std::uint16_t GetStreamIndex(std::uint64_t stream);

  Trace trace_;
  absl::flat_hash_map<std::uint64_t, std::uint32_t> alloc_rows_;  // Row index by live block id.
  absl::flat_hash_map<std::uint64_t, std::uint16_t> streams_;
  absl::flat_hash_map<std::string, std::uint32_t> names_;
  absl::flat_hash_map<std::vector<std::uint32_t>, std::uint32_t> stacks_;
  std::size_t name_bytes_ = 0;
  std::vector<std::uint32_t> free_slots_;
  std::vector<std::uint32_t> step_rows_;
  std::size_t live_bytes_ = 0;
  std::size_t failure_count_ = 0;
};

}  // namespace millpond::bench
