// Everything that the doctor assumes about the text of Millpond's own error messages.
#pragma once

#include <optional>
#include <vector>

#include "bindings/cli/doctor/log/patterns.h"

namespace millpond::doctor {

// A pattern here is merged into the general pattern that has the same role and causes.
std::vector<LogPattern> MakeMillpondPatterns();

// Returns the cause that an out-of-memory message reports. `context` is the lowercase text of a
// kMillpondAdvice match.
std::optional<Cause> ParseMillpondCause(Text context);

}  // namespace millpond::doctor
