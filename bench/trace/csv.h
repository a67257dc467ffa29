// Millpond's own trace format.
#pragma once

#include <string>

#include "bench/trace/input.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// Reads a trace, or an RMM log. Throws Error (kInvalidArgument) with the line and the cause.
Trace ReadCsvTrace(Input& input);

// Throws Error (kInvalidArgument) if `path` exists or cannot be written.
void WriteCsvTrace(const Trace& trace, const std::string& path);

}  // namespace millpond::bench
