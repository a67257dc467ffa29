// The interposer's messages, which go to standard error.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "bindings/preload/callers.h"
#include "millpond/error.h"

namespace millpond::preload {

// Each prints at most once per process: programs probe for memory with failing allocations, and a
// sticky error fails every later call.
void PrintOutOfMemoryOnce(const Error& error);
void PrintStickyErrorOnce(CUresult result, const char* call);

// Counts bytes by client and kind, for the warning at exit that a client bypassed the pool.
enum class AllocationKind {
  kSynchronous,
  kVirtualMemory,
  kManaged,
  kNonPrimaryContext,
  kDriverPool,
  // These are reported only in a summary, since nothing is wrong with them.
  kPlainRequested,
  kPlainForLibrary
};
void CountAllocation(const Caller& caller, AllocationKind kind, std::size_t bytes);

}  // namespace millpond::preload
