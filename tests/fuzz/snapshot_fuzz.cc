// Fuzzes the JSON readers: of the oom_snapshot option's file, and of PyTorch's profiles.
#include <algorithm>
#include <cstdint>

#include "tests/fuzz/require.h"
#include "tests/fuzz/trace_properties.h"

namespace millpond::fuzz {
namespace {

void CheckInput(std::string_view bytes) {
  if (!bytes.starts_with('{')) return;
  const auto trace = ReadAndValidateTrace(bytes);
  if (!trace || trace->metadata.format != bench::Format::kFailureSnapshot) return;
  CheckRoundTrip(*trace);

  // The trace allocates the live blocks, then the failed request if there is one.
  const bench::TraceMetadata& metadata = trace->metadata;
  const std::size_t live =
      std::ranges::count(metadata.blocks, BlockState::kLive, &bench::SnapshotBlock::state);
  const std::size_t failure_count = metadata.explanation.empty() ? 0 : 1;
  REQUIRE(trace->rows.size() == live + failure_count);
  REQUIRE(trace->trailing_frees.size() == live + failure_count);
  REQUIRE(metadata.failures.size() == failure_count);
  REQUIRE(failure_count == 0 || metadata.failures.front().row == live);

  // Truncation adds no block, and drops none without a warning.
  if (const auto truncated = ReadAndValidateTrace(TruncateByHash(bytes))) {
    REQUIRE(HasSamePrefix(*trace, *truncated,
                          truncated->rows.size() - truncated->metadata.failures.size()));
    REQUIRE(truncated->metadata.blocks.size() == metadata.blocks.size() ||
            !truncated->warnings.empty());
  }
}

}  // namespace
}  // namespace millpond::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  millpond::fuzz::CheckInput({reinterpret_cast<const char*>(data), size});
  return 0;
}
