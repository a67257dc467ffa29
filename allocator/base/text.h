#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"

namespace millpond::internal {

// Returns valid UTF-8 with control characters and bidirectional overrides replaced by spaces.
inline std::string SanitizeText(std::string_view raw) {
  using nlohmann::ordered_json;
  const std::string valid = ordered_json::parse(
      ordered_json(raw).dump(-1, ' ', false, ordered_json::error_handler_t::replace));
  std::string text;
  for (std::size_t offset = 0; offset < valid.size(); ++offset) {
    const auto skip_if_in_range = [&](std::string_view low, std::string_view high) {
      const std::string_view sequence = std::string_view(valid).substr(offset, low.size());
      if (sequence < low || sequence > high) return false;
      offset += low.size() - 1;
      return true;
    };
    const bool is_control = absl::ascii_iscntrl(valid[offset]) ||
                            skip_if_in_range("\xc2\x80", "\xc2\x9f") ||
                            skip_if_in_range("\xe2\x80\xa8", "\xe2\x80\xaf") ||
                            skip_if_in_range("\xe2\x81\xa5", "\xe2\x81\xaf");
    text += is_control ? ' ' : valid[offset];
  }
  return text;
}

}  // namespace millpond::internal
