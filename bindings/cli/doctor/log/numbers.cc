#include "bindings/cli/doctor/log/numbers.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

constexpr double kMaxNumber = 1e19;  // Fits in a size_t.

// TensorFlow's MB are MiB.
constexpr auto kUnits = std::to_array<std::pair<Text, std::size_t>>({{"kib", kKiB},
                                                                     {"kb", kKiB},
                                                                     {"mib", kMiB},
                                                                     {"mb", kMiB},
                                                                     {"gib", kGiB},
                                                                     {"gb", kGiB},
                                                                     {"tib", kTiB},
                                                                     {"tb", kTiB}});

std::optional<double> ParseNumber(Text text) {
  if (text.empty() || !absl::ascii_isdigit(text.front())) return std::nullopt;
  double value = 0;
  text.remove_prefix(absl::from_chars(text.data(), text.data() + text.size(), value).ptr -
                     text.data());
  // CuPy separates thousands with commas.
  for (int digits = 0; absl::StartsWith(text, ",") && text.size() >= 4 &&
                       absl::ascii_isdigit(text[1]) && absl::SimpleAtoi(text.substr(1, 3), &digits);
       text.remove_prefix(4)) {
    value = value * 1000 + digits;
  }
  text = absl::StripLeadingAsciiWhitespace(text);
  for (const auto& [unit, bytes] : kUnits) {
    if (absl::StartsWith(text, unit)) value *= bytes;
  }
  return std::min(value, kMaxNumber);
}

}  // namespace

std::optional<double> ParseNumberAfter(Text message, std::initializer_list<Text> markers) {
  for (const Text marker : markers) {
    const std::size_t offset = message.find(marker);
    if (offset == Text::npos) continue;
    const std::size_t start = message.find_first_not_of(" =:(", offset + marker.size());
    if (start == Text::npos) continue;
    if (const std::optional<double> number = ParseNumber(message.substr(start))) return number;
  }
  return std::nullopt;
}

std::optional<double> ParseNumberBefore(Text message, std::initializer_list<Text> markers) {
  constexpr std::size_t kMaxUnitLength = sizeof " bytes";
  for (const Text marker : markers) {
    const std::size_t offset = message.find(marker);
    if (offset == Text::npos) continue;
    const std::size_t last_digit = message.find_last_of("0123456789", offset);
    if (last_digit == Text::npos || offset - last_digit > kMaxUnitLength) continue;
    // If there is no match, npos + 1 wraps to 0.
    const std::size_t start = message.find_last_not_of("0123456789.", last_digit) + 1;
    if (const std::optional<double> number = ParseNumber(message.substr(start))) return number;
  }
  return std::nullopt;
}

}  // namespace millpond::doctor
