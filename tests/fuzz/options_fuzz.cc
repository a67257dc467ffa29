// Fuzzes Options::With and ParseSize.
#include <cmath>
#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "millpond/options.h"
#include "millpond/size.h"
#include "tests/fuzz/require.h"

namespace millpond::fuzz {
namespace {

std::string FormatAsText(std::optional<std::size_t> size) {
  return size ? std::to_string(*size) : "default";
}

std::string FormatAsText(const Options& options) {
  return absl::StrFormat(
      "limit=%s,fraction=%.17g,max_growth=%s,preallocate=%d,headroom=%s,debug=%d,allow_unrecorded_"
      "uses=%d,"
      "oom_snapshot=%s,idle_seconds=%.17g",
      FormatAsText(options.limit), options.fraction, FormatAsText(options.max_growth),
      options.preallocate, FormatAsText(options.headroom), options.debug,
      options.allow_unrecorded_uses,
      options.oom_snapshot.empty() ? "default" : options.oom_snapshot, options.idle_seconds);
}

void CheckSize(const std::string& text) {
  const auto size = TryParse([&] { return ParseSize(text); });
  if (!size) return;
  REQUIRE(*size <= kLargestRequest);
  REQUIRE(ParseSize(std::to_string(*size)) == *size);
  REQUIRE(ParseSize(" " + absl::AsciiStrToUpper(text) + " ") == *size);
  // FormatSize prints two decimals, so its relative error is at most 0.5%.
  const double rounded = ParseSize(FormatSize(*size));
  REQUIRE(std::abs(rounded - *size) <= 0.005 * *size + 1);
}

void CheckOptions(const std::string& text) {
  const auto options = TryParse([&] { return Options().With(text); });
  if (!options) return;
  REQUIRE(options->fraction > 0 && options->fraction <= 1);
  REQUIRE(std::isfinite(options->idle_seconds) && options->idle_seconds >= 0);
  REQUIRE(options->preallocate <= options->limit.value_or(kLargestRequest));
  REQUIRE(options->oom_snapshot.find('\0') == std::string::npos);
  REQUIRE(options->With(text) == *options);
  REQUIRE(Options().With(FormatAsText(*options)) == *options);
}

}  // namespace
}  // namespace millpond::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string text(data, data + size);
  millpond::fuzz::CheckSize(text);
  millpond::fuzz::CheckOptions(text);
  return 0;
}
