// cuDNN's entry points, loaded on first use. Descriptors are declared as void*, and enums as int.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <string>

#include "allocator/driver/cudnn_abi.h"
#include "millpond/libraries.h"

namespace millpond::internal {

struct CudnnApi {
  using Create = int (*)(void**);
  using Destroy = int (*)(void*);

  int (*create)(cudnnContext**) = nullptr;
  int (*destroy)(cudnnContext*) = nullptr;
  int (*set_stream)(cudnnContext*, CUstream) = nullptr;
  void (*last_error)(char*, std::size_t) = nullptr;

  int (*create_descriptor)(int, void**) = nullptr;
  Destroy destroy_descriptor = nullptr;
  int (*set_attribute)(void*, int, int, std::int64_t, const void*) = nullptr;
  int (*get_attribute)(void*, int, int, std::int64_t, std::int64_t*, void*) = nullptr;
  int (*finalize)(void*) = nullptr;
  int (*execute)(cudnnContext*, void*, void*) = nullptr;

  Create create_tensor = nullptr;
  Create create_filter = nullptr;
  Create create_convolution = nullptr;
  Destroy destroy_tensor = nullptr;
  Destroy destroy_filter = nullptr;
  Destroy destroy_convolution = nullptr;
  int (*set_tensor)(void*, int, int, const int*, const int*) = nullptr;
  int (*set_filter)(void*, int, int, int, const int*) = nullptr;
  int (*set_convolution)(void*, int, const int*, const int*, const int*, int, int) = nullptr;
  int (*set_groups)(void*, int) = nullptr;
  int (*set_math_type)(void*, int) = nullptr;
  struct LegacyPass {
    int (*get_algorithms)(cudnnContext*, void*, void*, void*, void*, int, int*,
                          cudnn::AlgorithmPerformance*) = nullptr;
    int (*workspace_size)(cudnnContext*, void*, void*, void*, void*, int, std::size_t*) = nullptr;
    int (*run)(cudnnContext*, const void*, void*, const void*, void*, const void*, void*, int,
               void*, std::size_t, const void*, void*, void*) = nullptr;
  };
  std::array<LegacyPass, 3> legacy{};  // Indexed by ConvPass.

  std::size_t (*version)() = nullptr;
  std::size_t (*cuda_version)() = nullptr;
  std::string path;
};

// Throws kNoLibrary on failure, and retries at the next call.
const CudnnApi& Cudnn();

// Throws kNoLibrary unless the loaded cuDNN is compatible with Millpond and the driver.
void RequireCompatibleCudnn();
// Returns the library's path and versions, for error messages.
std::string DescribeCudnn();

// Thrown inside a guarded call, which catches it and returns `status`.
struct CudnnFailure {
  int status = 0;
};
inline void CheckCudnn(int status) {
  if (status != cudnn::STATUS_SUCCESS) throw CudnnFailure{status};
}
// Like CheckCudnn, but returns false for a NOT_SUPPORTED status that is no version mismatch.
bool CheckCudnnSupport(int status);

using CudnnDescriptor = std::shared_ptr<void>;
CudnnDescriptor WrapDescriptor(void* descriptor, CudnnApi::Destroy destroy);

}  // namespace millpond::internal
