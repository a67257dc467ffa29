#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "millpond/client.h"
#include "millpond/statistics.h"
#include "millpond/stream.h"

namespace millpond {

enum class BlockState {
  kLive,      ///< Allocated.
  kCached,    ///< Free, and reserved for reuse.
  kPending,   ///< Freed, but still in use by another stream or a graph.
  kRemapped,  ///< Its pages are also mapped at another address, where they back a block.
};

enum class BlockLocation {
  kDevice,
  kHost,       ///< In host-backed pages, under Options::host_overflow.
  kSuspended,  ///< Its tag is suspended.
};

struct BlockInfo {
  std::uintptr_t address = 0;
  std::size_t size = 0;
  std::size_t requested = 0;  ///< The size before rounding. 0 unless `state` is kLive.
  BlockState state = BlockState::kCached;
  /// For kLive, the allocating stream. For kCached, the stream whose free list has the block, if
  /// any.
  std::optional<Stream> stream = std::nullopt;
  std::uint64_t private_pool = 0;      ///< PrivatePool::id() of its owner, or 0.
  bool is_among_small_blocks = false;  ///< It is in the memory for blocks under 2 MiB.
  bool is_stitched = false;            ///< It is an alias mapping of the pages of kRemapped blocks.
  Client client{};
  BlockLocation location = BlockLocation::kDevice;
};

/// A consistent copy of a pool's state.
struct Snapshot {
  Statistics statistics;
  std::vector<BlockInfo> blocks;  ///< In address order.
};

}  // namespace millpond
