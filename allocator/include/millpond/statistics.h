#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "millpond/export.h"

namespace millpond {

/// The stages that can run after a cache miss. The enumerators are not in execution order: the pool
/// grows into the headroom before it runs callbacks or blocks the host.
enum class SlowPathStage {
  kReuseFinished,     ///< Reused any stream's free blocks whose queued work had completed.
  kGrow,              ///< Reserved more memory from the driver.
  kBorrow,            ///< Reused another stream's free blocks after cuStreamWaitEvent.
  kDefragment,        ///< Remapped free pages into one contiguous address range.
  kRelease,           ///< Released cached memory of this or another pool to the driver.
  kPressureCallback,  ///< Ran a PressureCallback.
  kHostWait,          ///< Blocked the host until the work on freed blocks completed.
  kSpendHeadroom,     ///< Grew into Options::headroom.
};
inline constexpr std::size_t kSlowPathStageCount = 8;

/// Returns the name of `stage` on the "Tried:" line of an out-of-memory message.
MILLPOND_EXPORT std::string_view Name(SlowPathStage stage);

/// The driver API from which a pool reserves memory.
enum class Backing {
  kVirtualMemory,  ///< cuMemCreate pages in reserved address ranges. Can be defragmented.
  kSegments,       ///< cuMemAlloc: the driver has no virtual memory management, or `debug` is set.
};

/// A pool's counters. "Live" is PyTorch's "allocated", and "held" is its "reserved".
struct Statistics {
  std::size_t live_bytes = 0;  ///< The sum of the requested sizes, before rounding.
  std::size_t peak_live_bytes = 0;
  std::size_t held_bytes = 0;  ///< Reserved from the driver.
  std::size_t peak_held_bytes = 0;
  std::size_t cached_bytes = 0;   ///< Reserved, and free for reuse.
  std::size_t pending_bytes = 0;  ///< Freed, but still in use by another stream or a graph.
  std::size_t reserved_address_bytes = 0;  ///< Virtual address space, mapped or not.
  std::size_t live_blocks = 0;

  std::uint64_t allocations = 0;
  std::uint64_t misses = 0;    ///< Requests that entered the slow path.
  std::uint64_t failures = 0;  ///< Requests that threw OutOfMemory.
  /// Driver calls that allocate, free, create, map, set access to, unmap or release memory.
  std::uint64_t memory_calls = 0;
  std::uint64_t stream_waits = 0;  ///< cuStreamWaitEvent calls for cross-stream reuse.
  std::uint64_t host_waits = 0;    ///< Times that the pool blocked the host on queued work.
  std::array<std::uint64_t, kSlowPathStageCount> slow_path_stages{};

  Backing backing = Backing::kVirtualMemory;

  /// The byte counts above, and `live_blocks`, describe device memory and exclude the following.
  std::size_t suspended_bytes = 0;  ///< The device memory that Pool::Resume will reserve.
  std::size_t host_copy_bytes = 0;  ///< Host memory for suspended contents, or retained for them.
  std::size_t overflow_bytes = 0;   ///< Host-backed pages, under Options::host_overflow.
  std::size_t peak_overflow_bytes = 0;
  std::uint64_t overflow_allocations = 0;  ///< Requests that those pages have served.

  /// Returns the number of times that `stage` has run.
  std::uint64_t count(SlowPathStage stage) const {
    return slow_path_stages.at(static_cast<std::size_t>(stage));
  }
};

/// One request of `growth_bytes` plus `free_page_bytes` succeeds.
struct AvailableMemory {
  std::size_t growth_bytes = 0;    ///< Free device memory, within the limit and the fraction.
  std::size_t headroom_bytes = 0;  ///< The part of `growth_bytes` that is left for libraries.
  /// Cached bytes, without those that share a page with an allocated block.
  std::size_t free_page_bytes = 0;
};

}  // namespace millpond
