#pragma once

#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// Unescapes the strings of a notebook or of JSON lines, and drops a notebook's source cells, which
// may mention errors that did not occur. Unlike a JSON parser it preserves line numbers, never
// buffers a whole string, and passes truncated or invalid JSON through.
class JsonUnescaper {
 public:
  static bool LooksLikeJson(Text prefix);

  explicit JsonUnescaper(Text prefix);

  // The result is valid until the next call.
  Text Unescape(Text chunk);

 private:
  enum class State { kOutside, kInString, kAfterBackslash, kInUnicodeEscape };

  void ConsumeOutsideString(char byte);
  void ConsumeEscape(char byte);
  void EmitByte(char byte);

  bool is_notebook_;
  State state_ = State::kOutside;
  std::string last_string_;  // Truncated to a prefix.
  std::string hex_digits_;   // The digits after \u.
  bool is_in_source_ = false;
  bool is_in_source_list_ = false;
  std::string output_;
};

}  // namespace millpond::doctor
