// Reads the pickle that torch.cuda.memory._dump_snapshot writes.
#pragma once

#include <optional>

#include "bench/trace/input.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// Reads the records of `gpu`, or of the one that SelectGpu returns. Throws Error
// (kInvalidArgument).
Trace ReadTorchSnapshot(Input& input, std::optional<std::size_t> gpu);

}  // namespace millpond::bench
