// Large pageable host allocations.
#pragma once

#include <cstddef>

namespace millpond::internal {

// Returns uncommitted memory that prefers huge pages and that a forked child does not inherit, or
// null. `bytes` is a multiple of 2 MiB.
std::byte* MapHostMemory(std::size_t bytes);
void UnmapHostMemory(std::byte* data, std::size_t bytes);

// Returns the bytes that the process can commit without swapping or exceeding a cgroup's limit.
// MapHostMemory succeeds beyond that, and the kernel then kills the process at a page fault.
std::size_t ReadAvailableHostBytes();

}  // namespace millpond::internal
