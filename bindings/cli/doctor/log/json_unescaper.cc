#include "bindings/cli/doctor/log/json_unescaper.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace millpond::doctor {
namespace {

constexpr Text kSourceKey = "source";

}  // namespace

bool JsonUnescaper::LooksLikeJson(Text prefix) {
  prefix = absl::StripLeadingAsciiWhitespace(prefix);
  if (absl::ConsumePrefix(&prefix, "[")) prefix = absl::StripLeadingAsciiWhitespace(prefix);
  return absl::ConsumePrefix(&prefix, "{") &&
         absl::StartsWith(absl::StripLeadingAsciiWhitespace(prefix), "\"");
}

JsonUnescaper::JsonUnescaper(Text prefix)
    : is_notebook_(absl::StrContains(prefix, "\"cell_type\"")) {}

Text JsonUnescaper::Unescape(Text chunk) {
  output_.clear();
  for (const char byte : chunk) {
    if (byte == '\n') {
      state_ = State::kOutside;
      output_ += byte;
    } else if (state_ == State::kOutside) {
      ConsumeOutsideString(byte);
    } else if (state_ != State::kInString) {
      ConsumeEscape(byte);
    } else if (byte == '\\') {
      state_ = State::kAfterBackslash;
    } else if (byte == '"') {
      state_ = State::kOutside;
      // A notebook's strings are its output's lines.
      EmitByte(is_notebook_ ? '\r' : byte);
    } else {
      if (last_string_.size() <= kSourceKey.size()) last_string_ += byte;
      EmitByte(byte);
    }
  }
  return output_;
}

void JsonUnescaper::ConsumeOutsideString(char byte) {
  if (byte == '"') {
    state_ = State::kInString;
    last_string_.clear();
  } else if (byte == ':') {
    is_in_source_ = is_notebook_ && last_string_ == kSourceKey;
    is_in_source_list_ = false;
  } else if (byte == '[') {
    is_in_source_list_ = is_in_source_;
  } else if (byte == ']' || (byte == ',' && !is_in_source_list_)) {
    is_in_source_ = false;
  }
  if (!is_notebook_ || byte != '"') EmitByte(byte);
}

void JsonUnescaper::ConsumeEscape(char byte) {
  if (state_ == State::kInUnicodeEscape) {
    hex_digits_ += byte;
    if (hex_digits_.size() < 4) return;
    int value = 0;
    EmitByte(absl::SimpleHexAtoi(hex_digits_, &value) && value < 0x80 && value != '\n'
                 ? static_cast<char>(value)
                 : '?');
  } else if (byte == 'u') {
    hex_digits_.clear();
    state_ = State::kInUnicodeEscape;
    return;
  } else if (byte == 'n' || byte == 'r' || byte == 'b') {
    EmitByte('\r');  // Ends a line without advancing the line number.
  } else {
    EmitByte(byte == 't' ? ' ' : byte);
  }
  state_ = State::kInString;
}

void JsonUnescaper::EmitByte(char byte) {
  if (!is_in_source_) output_ += byte;
}

}  // namespace millpond::doctor
