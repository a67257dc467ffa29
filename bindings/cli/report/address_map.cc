#include "bindings/cli/report/address_map.h"

#include <algorithm>

namespace millpond::bench {
namespace {

// A block smaller than the total size divided by this shares a cell with adjacent small blocks.
constexpr std::size_t kMinCellDivisor = 2000;

}  // namespace

std::vector<MapCell> BuildAddressMap(std::span<const SnapshotBlock> blocks) {
  std::vector<SnapshotBlock> sorted(blocks.begin(), blocks.end());
  std::ranges::sort(sorted, {}, &SnapshotBlock::address);
  std::size_t total_bytes = 0;
  for (const SnapshotBlock& block : sorted) total_bytes += block.size;
  const std::size_t min_cell_bytes = total_bytes / kMinCellDivisor + 1;

  std::vector<MapCell> cells;
  std::size_t cell_bytes = min_cell_bytes;
  std::uint64_t previous_end = 0;
  for (const SnapshotBlock& block : sorted) {
    if (cell_bytes >= min_cell_bytes || block.size >= min_cell_bytes) {
      cells.push_back({.address = block.address, .starts_range = block.address != previous_end});
      cell_bytes = 0;
    }
    MapCell& cell = cells.back();
    cell.bytes.at(static_cast<std::size_t>(block.state)) += block.size;
    ++cell.blocks;
    if (block.state == BlockState::kLive && block.size > cell.largest_live.size) {
      cell.largest_live = block;
    }
    cell_bytes += block.size;
    previous_end = block.address + block.size;
  }
  return cells;
}

}  // namespace millpond::bench
