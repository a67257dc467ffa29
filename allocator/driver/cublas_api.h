// The subset of the cuBLAS and cuBLASLt ABI that Millpond uses, so that the build needs neither.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "allocator/platform/shared_library.h"
#include "millpond/libraries.h"

namespace millpond::internal {

// Each function loads its library on first use. It throws kNoLibrary on failure, and retries at the
// next call.
const SharedLibrary& GetCublasLibrary();

struct CublasApi {
  int (*create)(cublasContext**) = nullptr;
  int (*destroy)(cublasContext*) = nullptr;
  int (*set_stream)(cublasContext*, CUstream) = nullptr;
  int (*set_workspace)(cublasContext*, void*, std::size_t) = nullptr;
  int (*set_pointer_mode)(cublasContext*, int) = nullptr;
  int (*set_math_mode)(cublasContext*, int) = nullptr;
};
const CublasApi& Cublas();

struct CublasLtApi {
  int (*create)(cublasLtContext**) = nullptr;
  int (*destroy)(cublasLtContext*) = nullptr;
};
const CublasLtApi& CublasLt();

}  // namespace millpond::internal
