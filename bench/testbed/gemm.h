#pragma once

#include "allocator/driver/cublas_api.h"

namespace millpond::bench {

// Computes c = a * b for column-major floats, where `a` is `rows` x `inner`. Returns the cuBLAS
// status.
inline int Gemm(cublasContext* handle, const void* a, const void* b, void* c, int rows, int inner,
                int columns) {
  using Sgemm = int(cublasContext*, int, int, int, int, int, const float*, const void*, int,
                    const void*, int, const float*, void*, int);
  static Sgemm* const sgemm = [] {
    Sgemm* found = nullptr;
    internal::GetCublasLibrary().Require("cublasSgemm_v2", found);
    return found;
  }();
  const float one = 1;
  const float zero = 0;
  return sgemm(handle, 0, 0, rows, columns, inner, &one, a, rows, b, inner, &zero, c, rows);
}

}  // namespace millpond::bench
