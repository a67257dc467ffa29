#pragma once

#include <vector>

#include "millpond/c_api.h"

namespace millpond::torch {

// Returns the pools of the devices that PyTorch has used.
using PoolLister = std::vector<millpond_pool*> (*)();

// PyTorch has no interface for the memory that CUDA's libraries allocate by themselves, so this
// redirects a few of its imports. Creating a handle is retried after the cache is released, and a
// library call that fails for lack of memory raises `out_of_memory_type` rather than RuntimeError.
void InstallLibraryErrorHooks(void* out_of_memory_type, PoolLister list_pools);

}  // namespace millpond::torch
