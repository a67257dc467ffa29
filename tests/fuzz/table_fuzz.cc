// Fuzzes the CSV trace reader, the RMM log reader and format detection.
#include <algorithm>
#include <cstdint>

#include "tests/fuzz/require.h"
#include "tests/fuzz/trace_properties.h"

namespace millpond::fuzz {
namespace {

void CheckInput(std::string_view bytes) {
  const auto trace = ReadAndValidateTrace(bytes);
  if (!trace) return;
  const std::string csv_text = CheckRoundTrip(*trace);

  // If Millpond's output is truncated at any byte, exactly the complete rows are read.
  const std::string_view prefix = TruncateByHash(csv_text);
  const auto truncated = ReadAndValidateTrace(prefix);
  const std::size_t first_alloc_end = csv_text.find('\n', csv_text.find("alloc"));
  REQUIRE(truncated.has_value() == (prefix.size() > first_alloc_end));
  if (!truncated) return;
  REQUIRE(std::ssize(truncated->rows) == std::ranges::count(prefix, '\n') - 1);
  REQUIRE(HasSamePrefix(*trace, *truncated, truncated->rows.size()));
  REQUIRE(truncated->warnings.empty() == prefix.ends_with('\n'));
}

}  // namespace
}  // namespace millpond::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  millpond::fuzz::CheckInput({reinterpret_cast<const char*>(data), size});
  return 0;
}
