// Assertions and helpers shared by the fuzzers.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <type_traits>

#include "millpond/error.h"

#define REQUIRE(condition) \
  ((condition) ? void() : ::millpond::fuzz::AbortOnFailedCheck(__FILE__, __LINE__, #condition))

namespace millpond::fuzz {

[[noreturn]] inline void AbortOnFailedCheck(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
  std::abort();
}

// Whether `text` has no control character other than newline, including UTF-8-encoded C1 controls.
inline bool IsTerminalSafe(std::string_view text) {
  unsigned char previous_byte = 0;
  for (const unsigned char byte : text) {
    if ((byte < ' ' && byte != '\n') || byte == 0x7f) return false;
    if (previous_byte == 0xc2 && byte >= 0x80 && byte < 0xa0) return false;
    previous_byte = byte;
  }
  return true;
}

// Returns nullopt if `parse` throws a well-formed Error (kInvalidArgument). Any other exception
// aborts.
template <typename Parse>
std::optional<std::invoke_result_t<Parse>> TryParse(const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    REQUIRE(error.code() == ErrorCode::kInvalidArgument);
    REQUIRE(IsTerminalSafe(message));
    REQUIRE(message.size() > 10 && message.size() < 2000);
    return std::nullopt;
  }
}

}  // namespace millpond::fuzz
