// Invariants of a trace in any input format.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "bench/trace/trace.h"

namespace millpond::fuzz {

// Returns nullopt if the input is rejected. Aborts if an accepted trace violates an invariant.
std::optional<bench::Trace> ReadAndValidateTrace(std::string_view bytes,
                                                 std::optional<std::size_t> gpu = std::nullopt);

// Writes `trace` as CSV and aborts unless it reads back equal. Returns the CSV text.
std::string CheckRoundTrip(const bench::Trace& trace);

// Whether the first `count` rows of `trace` and `prefix` are equal.
bool HasSamePrefix(const bench::Trace& trace, const bench::Trace& prefix, std::size_t count);

// Returns a prefix whose length is a hash of `bytes`, so that failures are reproducible.
std::string_view TruncateByHash(std::string_view bytes);

}  // namespace millpond::fuzz
