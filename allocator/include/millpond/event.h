#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "millpond/client.h"
#include "millpond/stream.h"

namespace millpond {

/// One operation of a pool, as passed to an Observer. Unrelated to CUDA events.
struct Event {
  enum class Kind { kAllocate, kFree, kUse, kGrow, kRelease, kOutOfMemory };

  Kind kind = Kind::kAllocate;
  /// The order in which the pool performed the operations. Concurrent threads may deliver events
  /// out of order.
  std::uint64_t sequence = 0;
  std::uintptr_t address = 0;  ///< 0 for kOutOfMemory.
  std::size_t bytes = 0;
  std::optional<Stream> stream = std::nullopt;  ///< For kAllocate, kFree and kUse.
  /// For kGrow and kRelease: whether the memory serves blocks under 2 MiB.
  bool is_for_small_blocks = false;
  /// For kGrow and kRelease: whether the memory is a cuMemAlloc segment instead of mapped pages.
  bool is_segment = false;
  Client client{};          ///< For kAllocate.
  bool is_on_host = false;  ///< For kAllocate: Options::host_overflow served the request.
};

}  // namespace millpond
