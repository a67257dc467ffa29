// Parses numbers and sizes in a lowercase message.
#pragma once

#include <initializer_list>
#include <optional>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// Each parses the number adjacent to the first of `markers` that has one. Sizes are returned in
// bytes.
std::optional<double> ParseNumberAfter(Text message, std::initializer_list<Text> markers);
std::optional<double> ParseNumberBefore(Text message, std::initializer_list<Text> markers);

}  // namespace millpond::doctor
