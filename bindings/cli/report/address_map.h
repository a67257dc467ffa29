#pragma once

#include <array>
#include <span>
#include <vector>

#include "bench/trace/metadata.h"

namespace millpond::bench {

// One block, or consecutive blocks that are each too small to draw.
struct MapCell {
  std::uint64_t address = 0;
  bool starts_range = false;           // Not contiguous with the previous cell.
  std::array<std::size_t, 4> bytes{};  // Indexed by BlockState.
  std::size_t blocks = 0;
  SnapshotBlock largest_live;  // Its size is 0 if no block is allocated.
};

// Returns cells in address order: at most a few thousand, for any number of blocks.
std::vector<MapCell> BuildAddressMap(std::span<const SnapshotBlock> blocks);

}  // namespace millpond::bench
