#pragma once

// Requires the CMake target millpond::libtorch, so millpond.h does not include it.

#include <stdexcept>

#include "millpond/c_api.h"
#include "millpond/error.h"
#include "millpond/export.h"
#include "millpond/pool.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" MILLPOND_EXPORT int millpond_torch_install(void* out_of_memory_type);

namespace millpond {

/// Makes the default pools libtorch's CUDA allocator, and passes `options` to
/// Pool::UpdateDefaultOptions. Does not initialize CUDA. Throws Error (kInvalidArgument) if
/// `options` is invalid, or if libtorch has already initialized its own allocator. Not thread-safe.
inline void InstallInLibtorch(const char* options = "") {
  Pool::UpdateDefaultOptions(options);
  constexpr int kAlreadyInitialized = -2;
  const int status = millpond_torch_install(nullptr);
  if (status == kAlreadyInitialized) {
    throw Error(ErrorCode::kInvalidArgument,
                "libtorch has already initialized its own allocator. Call InstallInLibtorch() "
                "before anything uses the GPU.");
  }
  if (status == MILLPOND_HOST_ERROR) throw std::runtime_error(millpond_last_error());
  if (status != MILLPOND_OK) throw Error(static_cast<ErrorCode>(status), millpond_last_error());
}

}  // namespace millpond
