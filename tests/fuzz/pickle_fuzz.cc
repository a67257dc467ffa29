// Fuzzes the pickle parser and the PyTorch snapshot reader.
#include <cstdint>

#include "tests/fuzz/require.h"
#include "tests/fuzz/trace_properties.h"

namespace millpond::fuzz {
namespace {

void CheckInput(std::string_view bytes) {
  if (!bytes.starts_with('\x80')) return;
  const auto trace = ReadAndValidateTrace(bytes);
  if (!trace) return;
  REQUIRE(trace->metadata.format == bench::Format::kTorchSnapshot);
  CheckRoundTrip(*trace);
  ReadAndValidateTrace(bytes, /*gpu=*/bytes.size() % 2);

  // A truncated pickle is rejected, so a prefix that parses lacks only bytes after STOP.
  if (const auto truncated = ReadAndValidateTrace(TruncateByHash(bytes))) {
    REQUIRE(truncated->rows.size() == trace->rows.size() &&
            HasSamePrefix(*trace, *truncated, truncated->rows.size()));
  }
}

}  // namespace
}  // namespace millpond::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  millpond::fuzz::CheckInput({reinterpret_cast<const char*>(data), size});
  return 0;
}
