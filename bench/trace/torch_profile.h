// Reads the [memory] events of torch.profiler's export_chrome_trace.
#pragma once

#include <optional>

#include "bench/trace/input.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// Reads the events of `gpu`, or of the one that SelectGpu returns. An allocation's stack is the
// functions, modules and operators that enclose it. Throws Error (kInvalidArgument).
Trace ReadTorchProfile(Input& input, std::optional<std::size_t> gpu);

}  // namespace millpond::bench
