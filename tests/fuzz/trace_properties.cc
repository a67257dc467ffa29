#include "tests/fuzz/trace_properties.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <span>
#include <vector>

#include "bench/trace/csv.h"
#include "bench/trace/read.h"
#include "millpond/size.h"
#include "tests/fuzz/memory_file.h"
#include "tests/fuzz/require.h"

namespace millpond::fuzz {
namespace {

using bench::Op;
using bench::Row;
using bench::Trace;

// Replay indexes by slot and stream without bounds checks, so every row must be valid.
void CheckRows(const Trace& trace) {
  struct SlotState {
    const Row* alloc = nullptr;
    bool is_shared = false;
  };
  std::vector<SlotState> slots(trace.slot_count);
  std::size_t live_bytes = 0;
  std::size_t peak = 0;
  const auto replay_row = [&](const Row& row) {
    if (row.op == Op::kStep) return;
    REQUIRE(row.slot < trace.slot_count && row.stream < trace.stream_count);
    SlotState& live = slots[row.slot];
    REQUIRE((live.alloc == nullptr) == (row.op == Op::kAlloc));
    if (row.op == Op::kAlloc) {
      REQUIRE(row.bytes <= kLargestRequest - live_bytes);
      live = {&row};
      peak = std::max(peak, live_bytes += row.bytes);
    }
    REQUIRE(row.bytes == live.alloc->bytes);
    live.is_shared |= row.stream != live.alloc->stream;
    if (row.op == Op::kFree) {
      REQUIRE(live.is_shared == live.alloc->is_shared);
      live_bytes -= row.bytes;
      live = {};
    }
  };
  REQUIRE(trace.slot_count > 0);
  REQUIRE(trace.peak_row < trace.rows.size() && trace.second_half_row < trace.rows.size());
  for (const Row& row : trace.rows) {
    replay_row(row);
    if (&row == &trace.rows[trace.peak_row]) REQUIRE(live_bytes == trace.peak_live_bytes);
  }
  for (const Row& row : trace.trailing_frees) replay_row(row);
  REQUIRE(std::ranges::none_of(slots, [](const SlotState& live) { return live.alloc != nullptr; }));
  REQUIRE(peak == trace.peak_live_bytes);
  REQUIRE(trace.stream_ids.size() == trace.stream_count &&
          trace.stream_count <= bench::kMaxStreamCount);
  REQUIRE(std::set(trace.stream_ids.begin(), trace.stream_ids.end()).size() == trace.stream_count);
}

void CheckLabel(const Trace& trace, const bench::Label& label) {
  REQUIRE(label.client < trace.names.size() && label.stack < trace.names.size());
}

// The report does unchecked arithmetic on these fields.
void CheckMetadata(const Trace& trace) {
  const bench::TraceMetadata& metadata = trace.metadata;
  REQUIRE(metadata.prefix_row_count <= trace.rows.size());
  for (const bench::FailedRequest& failure : metadata.failures) {
    REQUIRE(failure.row >= metadata.prefix_row_count && failure.row <= trace.rows.size());
  }
  REQUIRE(std::ranges::is_sorted(metadata.reserved_samples, {}, &bench::ReservedBytesSample::row));
  for (const bench::ReservedBytesSample& held : metadata.reserved_samples) {
    REQUIRE(held.row <= trace.rows.size() && held.bytes <= metadata.peak_held_bytes);
  }
  for (const bench::SnapshotBlock& block : metadata.blocks) {
    REQUIRE(block.size <= kLargestRequest && block.requested <= block.size);
    REQUIRE(block.address + block.size >= block.address);
    CheckLabel(trace, block.label);
  }
}

}  // namespace

std::optional<Trace> ReadAndValidateTrace(std::string_view bytes, std::optional<std::size_t> gpu) {
  auto trace = TryParse([&] { return bench::ReadTrace(MemoryFile(bytes).path(), gpu); });
  if (!trace) return std::nullopt;
  CheckRows(*trace);
  CheckMetadata(*trace);
  REQUIRE(trace->labels.size() <= trace->rows.size());
  for (const bench::Label& label : trace->labels) CheckLabel(*trace, label);
  for (const std::string& warning : trace->warnings) REQUIRE(IsTerminalSafe(warning));
  return trace;
}

std::string CheckRoundTrip(const Trace& trace) {
  // WriteCsvTrace needs a path that does not exist.
  const auto path =
      std::filesystem::temp_directory_path() / ("millpond-fuzz-" + std::to_string(getpid()));
  bench::WriteCsvTrace(trace, path);
  std::string text(std::filesystem::file_size(path), '\0');
  std::ifstream(path).read(text.data(), std::ssize(text));
  std::filesystem::remove(path);

  const std::optional<Trace> reread = ReadAndValidateTrace(text);
  REQUIRE(reread && reread->warnings.empty());
  REQUIRE(reread->rows.size() == trace.rows.size() &&
          HasSamePrefix(*reread, trace, trace.rows.size()));
  REQUIRE(reread->second_half_row == trace.second_half_row && reread->peak_row == trace.peak_row);
  return text;
}

bool HasSamePrefix(const Trace& trace, const Trace& prefix, std::size_t count) {
  const auto is_same = [](const Row& a, const Row& b) {
    return a.op == b.op && a.bytes == b.bytes && a.slot == b.slot && a.stream == b.stream;
  };
  return count <= trace.rows.size() &&
         std::ranges::equal(std::span(trace.rows).first(count), std::span(prefix.rows).first(count),
                            is_same);
}

std::string_view TruncateByHash(std::string_view bytes) {
  return bytes.substr(0, std::hash<std::string_view>()(bytes) % bytes.size());
}

}  // namespace millpond::fuzz
