#pragma once

#include <optional>
#include <string>

#include "bench/trace/trace.h"

namespace millpond::bench {

// Reads a file or pipe in any format of docs/formats.md, detected from its content. `gpu` selects a
// device of a PyTorch snapshot or profile. Throws Error (kInvalidArgument) with the position and
// the cause.
Trace ReadTrace(const std::string& path, std::optional<std::size_t> gpu = std::nullopt);

}  // namespace millpond::bench
