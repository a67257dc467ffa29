#include "bindings/preload/synchronous_blocks.h"

#include <map>

#include "allocator/base/mutex.h"

namespace millpond::preload {
namespace {

struct BlockTable {
  internal::Mutex mutex;
  std::map<CUdeviceptr, SynchronousBlock> blocks ABSL_GUARDED_BY(mutex);
  // Starts high, so that ids do not collide with the driver's.
  std::uint64_t last_buffer_id ABSL_GUARDED_BY(mutex) = std::uint64_t{1} << 62;
};
BlockTable& block_table = *new BlockTable;

}  // namespace

void InsertSynchronousBlock(SynchronousBlock block) {
  const internal::MutexLock lock(block_table.mutex);
  block.id = ++block_table.last_buffer_id;
  block_table.blocks[block.address] = block;
}

std::optional<SynchronousBlock> FindSynchronousBlockContaining(CUdeviceptr address) {
  const internal::MutexLock lock(block_table.mutex);
  const auto after = block_table.blocks.upper_bound(address);
  if (after == block_table.blocks.begin()) return std::nullopt;
  const SynchronousBlock& block = std::prev(after)->second;
  return address - block.address < block.size ? std::optional(block) : std::nullopt;
}

std::optional<SynchronousBlock> ExtractSynchronousBlock(CUdeviceptr address) {
  const internal::MutexLock lock(block_table.mutex);
  const auto node = block_table.blocks.extract(address);
  return node ? std::optional(node.mapped()) : std::nullopt;
}

std::vector<void*> ExtractSynchronousBlocks(const DeviceRecord& record) {
  const internal::MutexLock lock(block_table.mutex);
  std::vector<void*> extracted;
  std::erase_if(block_table.blocks, [&](const auto& entry) {
    if (entry.second.record == &record) extracted.push_back(entry.second.block);
    return entry.second.record == &record;
  });
  return extracted;
}

}  // namespace millpond::preload
