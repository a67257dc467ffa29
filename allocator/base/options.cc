#include "millpond/options.h"

#include <cmath>
#include <cstdlib>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "allocator/base/errors.h"
#include "millpond/c_api.h"
#include "millpond/error.h"
#include "millpond/size.h"

namespace millpond {
namespace {

// The path and its null terminator must fit in the C API's structure.
constexpr std::size_t kMaxPathBytes = sizeof(millpond_options::oom_snapshot) - 1;

std::optional<std::size_t> ParseOptionalSize(const std::string& value) {
  if (absl::AsciiStrToLower(value) == "default") return std::nullopt;
  return ParseSize(value);
}

std::string ParseOptionalPath(const std::string& value) {
  if (absl::AsciiStrToLower(value) == "default") return "";
  if (value.find('\0') != std::string::npos)
    ThrowInvalidArgument("The path must not contain a NUL character.");
  if (bool flag = false; value.empty() || value.ends_with('/') || absl::SimpleAtob(value, &flag)) {
    ThrowInvalidArgument("Expected a file name such as oom.json, or default to disable it.");
  }
  return value;
}

void SetOption(Options& options, const std::string& name, const std::string& value) {
  if (name == "limit") {
    options.limit = ParseOptionalSize(value);
  } else if (name == "max_growth") {
    options.max_growth = ParseOptionalSize(value);
  } else if (name == "headroom") {
    options.headroom = ParseOptionalSize(value);
  } else if (name == "preallocate") {
    options.preallocate = ParseSize(value);
  } else if (name == "host_overflow") {
    options.host_overflow = ParseOptionalSize(value).value_or(0);
  } else if (name == "idle_seconds") {
    if (!absl::SimpleAtod(value, &options.idle_seconds))
      ThrowInvalidArgument("Expected a number of seconds, or 0 to disable it.");
  } else if (name == "fraction") {
    if (!absl::SimpleAtod(value, &options.fraction))
      ThrowInvalidArgument("Expected a number such as 0.5.");
  } else if (name == "debug" || name == "allow_unrecorded_uses") {
    bool& flag = name == "debug" ? options.debug : options.allow_unrecorded_uses;
    flag = true;
    if (!value.empty() && !absl::SimpleAtob(value, &flag))
      ThrowInvalidArgument("Expected true or false.");
  } else if (name == "oom_snapshot") {
    options.oom_snapshot = ParseOptionalPath(value);
  } else {
    ThrowInvalidArgument(
        "The options are limit, fraction, max_growth, preallocate, headroom, debug, "
        "allow_unrecorded_uses, oom_snapshot, idle_seconds and host_overflow.");
  }
}

}  // namespace

Options Options::With(std::string_view text) const {
  Options options = *this;
  const std::vector<std::string> settings =
      absl::StrSplit(std::string(text), ',', absl::SkipWhitespace());
  for (const std::string& setting : settings) {
    auto [name, value] =
        std::pair<std::string, std::string>(absl::StrSplit(setting, absl::MaxSplits('=', 1)));
    absl::StripAsciiWhitespace(&name);
    absl::StripAsciiWhitespace(&value);
    try {
      SetOption(options, absl::AsciiStrToLower(name), value);
    } catch (const Error& error) {
      ThrowInvalidArgument(absl::StrFormat("Invalid option '%s'. %s",
                                           absl::CHexEscape(setting.substr(0, 100)), error.what()));
    }
  }
  options.Validate();
  return options;
}

Options Options::FromEnvironment() {
  const char* text = std::getenv("MILLPOND_OPTIONS");
  try {
    return Options().With(text != nullptr ? text : "");
  } catch (const Error& error) {
    ThrowInvalidArgument(absl::StrFormat("In MILLPOND_OPTIONS: %s", error.what()));
  }
}

void Options::Validate() const {
  if (std::isnan(fraction) || fraction <= 0 || fraction > 1) {
    ThrowInvalidArgument(
        absl::StrFormat("fraction must be above 0 and at most 1, not %g.", fraction));
  }
  if (!std::isfinite(idle_seconds) || idle_seconds < 0) {
    ThrowInvalidArgument(absl::StrFormat("idle_seconds must be 0 or more, not %g.", idle_seconds));
  }
  for (const auto size :
       {limit, max_growth, headroom, std::optional(preallocate), std::optional(host_overflow)}) {
    if (size > kLargestRequest) {
      ThrowInvalidArgument(
          absl::StrFormat("A size option of %d bytes is too large: the maximum is %s.", *size,
                          FormatSize(kLargestRequest)));
    }
  }
  if (oom_snapshot.size() > kMaxPathBytes) {
    ThrowInvalidArgument(
        absl::StrFormat("The oom_snapshot path exceeds the maximum of %d bytes.", kMaxPathBytes));
  }
  if (limit && preallocate > *limit) {
    ThrowInvalidArgument(absl::StrFormat("preallocate (%s) is above the limit (%s).",
                                         FormatSize(preallocate), FormatSize(*limit)));
  }
}

}  // namespace millpond
