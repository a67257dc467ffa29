// Parses the events of a Chrome trace that PyTorch's profiler exported.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "bench/trace/input.h"

namespace millpond::bench {

// The fields that the reader uses. The last seven are from the event's "args".
struct ProfileEvent {
  std::string name;
  std::string category;
  std::string thread;
  double start_time = 0;
  std::optional<double> duration;
  std::optional<std::int64_t> device_type;
  std::optional<std::int64_t> device;
  std::optional<std::int64_t> address;
  std::optional<std::int64_t> bytes;  // Negative for a free.
  std::optional<std::int64_t> allocated_bytes;
  std::optional<std::int64_t> reserved_bytes;
  // Equal for a forward operator and the autograd node that it creates.
  std::optional<std::int64_t> sequence_number;
};

// Calls `on_event` in file order, in memory that is independent of the file's size. Returns false
// if the file is truncated. Throws Error (kInvalidArgument).
bool ParseProfileEvents(Input& input, const std::function<void(const ProfileEvent&)>& on_event);

}  // namespace millpond::bench
