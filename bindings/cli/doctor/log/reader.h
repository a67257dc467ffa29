#pragma once

#include <functional>
#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

inline constexpr Text kReportAdvice =
    "To see which allocations use the memory, run: millpond report FILE -o page.html";

// Reads a file or pipe to its end and passes it to `on_chunk`, converting UTF-16 to UTF-8. Throws
// Error (kInvalidArgument) on a read error, or if the input starts with the magic number of an
// archive or another binary format.
void ReadText(int descriptor, const std::string& name, const std::function<void(Text)>& on_chunk);

}  // namespace millpond::doctor
