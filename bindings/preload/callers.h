#pragma once

#include "millpond/client.h"

namespace millpond::preload {

struct Caller {
  Client client;
  // An NVIDIA or communication library, which may export or register its allocations.
  bool is_library = false;
};

// Identifies the module that made the current interposed call. If `return_address` is in the shared
// CUDA runtime, unwinds the stack to the runtime's caller.
Caller FindCaller(const void* return_address);

// Like FindCaller, but a repeated call path needs no lock and no unwinding. `frame` points into the
// stack frame that returns to `return_address`.
Caller FindCallerCached(const void* return_address, const void* frame);

// Whether the process has loaded a library that needs the program's cudaMalloc buffers to be driver
// allocations: one that registers them for RDMA, or torch_memory_saver.
bool IsPlainAllocationLibraryLoaded();

}  // namespace millpond::preload
