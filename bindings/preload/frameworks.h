// Environment variables that `millpond run` sets for frameworks and for the interposer.
#pragma once

#include <array>

namespace millpond::preload {

inline constexpr const char* kSummaryVariable = "MILLPOND_SUMMARY";
inline constexpr const char* kPlainAllocationsVariable = "MILLPOND_PLAIN_ALLOCATIONS";

// A framework that uses its own pool unless `variable` is set to `unpooled_value`.
struct Framework {
  const char* client;
  const char* variable = nullptr;
  const char* unpooled_value = nullptr;
  // With this value, the framework calls cudaMalloc for each allocation and caches nothing.
  const char* plain_allocation_value = nullptr;
};

inline constexpr std::array<Framework, 4> kFrameworks = {{
    {"tensorflow", "TF_GPU_ALLOCATOR", "cuda_malloc_async", "cuda_malloc"},
    {"jax", "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async", "platform"},
    {"mxnet", "MXNET_GPU_MEM_POOL_TYPE", "Unpooled", "Unpooled"},
    {"torch"},
}};

// Set unless the user has set them.
inline constexpr std::array<std::array<const char*, 2>, 3> kDefaultSettings = {{
    // Without these two, TensorFlow and JAX preallocate most of the device with any allocator.
    {"TF_FORCE_GPU_ALLOW_GROWTH", "true"},
    {"XLA_PYTHON_CLIENT_PREALLOCATE", "false"},
    // NCCL registers a captured collective's buffers if they are cuMemMap memory. It skips a buffer
    // that spans pages, and can hang unless every rank decides alike.
    {"NCCL_GRAPH_REGISTER", "0"},
}};

}  // namespace millpond::preload
