// Allocated blocks in other processes. The importer requests the pages of a block one at a time,
// and maps them. The exporter neither moves nor releases them while the block is allocated.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "allocator/ipc/control_server.h"

namespace millpond::internal {

// Returns the text of an ExportTicket, which is the same until the block is freed.
std::string ExportBlock(PoolEndpoint& endpoint, void* pointer);
// Blocks that lie within one page share its mapping. If `should_synchronize`, releasing the result
// synchronizes the device even if other blocks keep the page mapped.
std::shared_ptr<void> ImportBlock(const std::shared_ptr<PoolMemory>& pool, std::string_view text,
                                  bool should_synchronize);

// Returns a PageResponse or a SegmentResponse. Throws if the block has been freed.
Packet ExportPage(PoolMemory& pool, const PageRequest& request);

// Throws unless CUDA is usable and `pool` holds device memory.
void RequireDeviceMemory(PoolMemory& pool);

}  // namespace millpond::internal
