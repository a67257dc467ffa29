#include "millpond/size.h"

#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"

namespace millpond {
namespace {

using Unit = std::pair<std::string_view, double>;
constexpr std::array<Unit, 10> kUnits = {{{"", 1},
                                          {"b", 1},
                                          {"kib", kKiB},
                                          {"mib", kMiB},
                                          {"gib", kGiB},
                                          {"tib", kTiB},
                                          {"kb", 1e3},
                                          {"mb", 1e6},
                                          {"gb", 1e9},
                                          {"tb", 1e12}}};

// Escapes `text`, because it may contain terminal control characters.
[[noreturn]] void ThrowInvalidSize(std::string_view text, const std::string& reason) {
  ThrowInvalidArgument(
      absl::StrFormat("'%s' %s", absl::CHexEscape(std::string(text.substr(0, 100))), reason));
}

}  // namespace

std::size_t ParseSize(std::string_view text) {
  std::string lower = absl::AsciiStrToLower(std::string(text));
  absl::StripAsciiWhitespace(&lower);
  const std::size_t number_length = std::min(lower.find_first_not_of("0123456789. "), lower.size());
  double number = 0;
  if (absl::SimpleAtod(lower.substr(0, number_length), &number)) {
    for (const auto& [name, factor] : kUnits) {
      if (lower.substr(number_length) != name || (factor == 1 && number != std::floor(number)))
        continue;
      if (number * factor <= kLargestRequest) return std::llround(number * factor);
      ThrowInvalidSize(text, "is too large: the maximum is " + FormatSize(kLargestRequest) + ".");
    }
  }
  ThrowInvalidSize(text,
                   "is not a size. Expected an integer byte count, or a number with KiB, MiB, GiB, "
                   "TiB, kB, MB, GB or TB.");
}

std::string FormatSize(std::size_t bytes) {
  for (const auto& [name, factor] :
       {std::pair("TiB", kTiB), {"GiB", kGiB}, {"MiB", kMiB}, {"KiB", kKiB}}) {
    if (bytes >= factor) {
      return absl::StrFormat("%.2f %s", static_cast<double>(bytes) / static_cast<double>(factor),
                             name);
    }
  }
  return absl::StrFormat("%d B", bytes);
}

}  // namespace millpond
