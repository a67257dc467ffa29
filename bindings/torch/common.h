// Definitions shared by the PyTorch layer. The layer is compiled on the user's machine, so it
// depends only on PyTorch's headers and Millpond's C API.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include <memory>

#include "millpond/c_api.h"

#define MILLPOND_TORCH_IS_AT_LEAST(minor) \
  (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace millpond::torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;
using Registration = std::unique_ptr<millpond_registration, decltype(&millpond_unregister)>;

inline constexpr MempoolId_t kNoPool{0, 0};

inline void CheckStatus(millpond_status status) {
  TORCH_CHECK(status == MILLPOND_OK, millpond_last_error());
}

// PyTorch counts allocated bytes in multiples of 512.
inline std::size_t RoundSize(std::size_t bytes) { return (bytes + 511) / 512 * 512; }

// PyTorch represents the legacy default stream as null.
inline cudaStream_t ToTorchStream(cudaStream_t stream) {
  return stream == cudaStreamLegacy ? nullptr : stream;
}

}  // namespace millpond::torch
