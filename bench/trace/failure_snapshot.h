// Reads the JSON file that the oom_snapshot option writes.
#pragma once

#include "bench/trace/input.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// The trace allocates the live blocks, then the failed request. Throws Error (kInvalidArgument).
Trace ReadFailureSnapshot(Input& input);

}  // namespace millpond::bench
