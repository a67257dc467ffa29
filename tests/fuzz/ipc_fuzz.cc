// Fuzzes the parsers of control socket messages and export tickets.
#include <cstdint>
#include <string>

#include "allocator/ipc/protocol.h"
#include "tests/fuzz/require.h"

// Each value has one encoding, so whatever parses must serialize to the same bytes.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace internal = millpond::internal;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (const auto message = internal::ParseMessage(input)) {
    REQUIRE(internal::SerializeMessage(*message) == input);
    REQUIRE(!internal::ParseMessage(input.substr(0, size - 1)));
    REQUIRE(!internal::ParseMessage(std::string(input) + '\0'));
  }
  if (const auto ticket = internal::ParseTicket(input)) {
    REQUIRE(internal::FormatTicket(*ticket) == input);
  }
  return 0;
}
