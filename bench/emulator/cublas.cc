// The emulated cuBLAS. Handles allocate device memory, and routines write their workspace. Sgemm
// and Saxpy also access their operands.
#include "bench/emulator/cublas.h"

#include "bench/emulator/stubs.h"

namespace millpond::emulator::cublas {
namespace {

Kernel MakeFloatAccess(const void* data, std::size_t count, bool writes) {
  return {reinterpret_cast<std::uintptr_t>(data), count * sizeof(float), writes};
}

Kernel MakeWorkspaceAccess(const Handle& handle) {
  return cublas::MakeWorkspaceAccess(handle.workspace, handle.workspace_bytes);
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  return CreateHandle(handle, MillpondEmulator()->GetLibraryModel().cublas_handle_bytes);
}
int cublasDestroy_v2(Handle* handle) { return DestroyHandle(handle); }

int cublasSetStream_v2(Handle* handle, CUstream stream) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return kNotInitialized;
  handle->stream = stream;
  handle->workspace = nullptr;
  handle->workspace_bytes = 0;
  return kSuccess;
}

int cublasSetWorkspace_v2(Handle* handle, void* workspace, std::size_t bytes) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return kNotInitialized;
  if (reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) return kInvalidValue;
  handle->workspace = workspace;
  handle->workspace_bytes = bytes;
  return kSuccess;
}

int cublasSetPointerMode_v2(Handle* handle, int mode) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return kNotInitialized;
  handle->pointer_mode = mode;
  return kSuccess;
}
int cublasSetMathMode(Handle* handle, int mode) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return kNotInitialized;
  handle->math_mode = mode;
  return kSuccess;
}
int cublasGetMathMode(Handle* handle, int* mode) {
  *mode = handle->math_mode;
  return kSuccess;
}
int cublasSetSmCountTarget() { return kSuccess; }
int cublasGetPointerMode_v2(Handle* handle, int* mode) {
  *mode = handle->pointer_mode;
  return kSuccess;
}

int cublasSgemm_v2(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k,
                   const float* /*alpha*/, const float* a, int lda, const float* b, int ldb,
                   const float* /*beta*/, float* c, int ldc) {
  if (m < 0 || n < 0 || k < 0 || lda < (transpose_a != 0 ? k : m) ||
      ldb < (transpose_b != 0 ? n : k) || ldc < m) {
    return kInvalidValue;
  }
  return LaunchKernels(
      handle->stream,
      {MakeFloatAccess(a, std::size_t{1} * lda * (transpose_a != 0 ? m : k), false),
       MakeFloatAccess(b, std::size_t{1} * ldb * (transpose_b != 0 ? k : n), false),
       MakeWorkspaceAccess(*handle), MakeFloatAccess(c, std::size_t{1} * ldc * n, true)});
}

int cublasSaxpy_v2(Handle* handle, int n, const float* /*alpha*/, const float* x, int x_stride,
                   float* y, int y_stride) {
  if (n <= 0) return kSuccess;
  return LaunchKernels(handle->stream,
                       {MakeFloatAccess(x, std::size_t{1} * (n - 1) * x_stride + 1, false),
                        MakeFloatAccess(y, std::size_t{1} * (n - 1) * y_stride + 1, true)});
}

// clang-format off
#define MILLPOND_ROUTINE(name) \
  int cublas##name(Handle* handle) { \
    return LaunchKernels(handle->stream, {MakeWorkspaceAccess(*handle)}); \
  }
#define MILLPOND_REAL(name) MILLPOND_ROUTINE(S##name) MILLPOND_ROUTINE(D##name)
#define MILLPOND_COMPLEX(name) MILLPOND_ROUTINE(C##name) MILLPOND_ROUTINE(Z##name)
#define MILLPOND_ALL(name) MILLPOND_REAL(name) MILLPOND_COMPLEX(name)
#define MILLPOND_INDEX(name) \
  MILLPOND_ROUTINE(Is##name) MILLPOND_ROUTINE(Id##name) \
  MILLPOND_ROUTINE(Ic##name) MILLPOND_ROUTINE(Iz##name)
#define MILLPOND_NORM(name) \
  MILLPOND_REAL(name) MILLPOND_ROUTINE(Sc##name) MILLPOND_ROUTINE(Dz##name)

MILLPOND_ROUTINE(Daxpy_v2) MILLPOND_COMPLEX(axpy_v2) MILLPOND_ROUTINE(Dgemm_v2)
MILLPOND_COMPLEX(gemm_v2) MILLPOND_ROUTINE(GemmEx) MILLPOND_ROUTINE(SgemmEx)
MILLPOND_ROUTINE(GemmStridedBatchedEx) MILLPOND_ROUTINE(DotEx) MILLPOND_ROUTINE(Csrot_v2)
MILLPOND_ROUTINE(Zdrot_v2) MILLPOND_ROUTINE(Csscal_v2) MILLPOND_ROUTINE(Zdscal_v2)
MILLPOND_INDEX(amax_v2) MILLPOND_INDEX(amin_v2) MILLPOND_NORM(asum_v2) MILLPOND_NORM(nrm2_v2)
MILLPOND_REAL(dot_v2) MILLPOND_REAL(ger_v2) MILLPOND_REAL(rotm_v2) MILLPOND_REAL(rotmg_v2)
MILLPOND_COMPLEX(dotc_v2) MILLPOND_COMPLEX(dotu_v2) MILLPOND_COMPLEX(gerc_v2)
MILLPOND_COMPLEX(geru_v2) MILLPOND_COMPLEX(hemm_v2) MILLPOND_COMPLEX(hemv_v2)
MILLPOND_COMPLEX(her_v2) MILLPOND_COMPLEX(her2_v2) MILLPOND_COMPLEX(herk_v2)
MILLPOND_COMPLEX(her2k_v2) MILLPOND_ALL(copy_v2) MILLPOND_ALL(gemv_v2) MILLPOND_ALL(rot_v2)
MILLPOND_ALL(rotg_v2) MILLPOND_ALL(scal_v2) MILLPOND_ALL(swap_v2) MILLPOND_ALL(symm_v2)
MILLPOND_ALL(symv_v2) MILLPOND_ALL(syr_v2) MILLPOND_ALL(syr2_v2) MILLPOND_ALL(syrk_v2)
MILLPOND_ALL(syr2k_v2) MILLPOND_ALL(trmm_v2) MILLPOND_ALL(trmv_v2) MILLPOND_ALL(trsm_v2)
MILLPOND_ALL(trsv_v2) MILLPOND_ALL(gelsBatched) MILLPOND_ALL(gemmBatched)
MILLPOND_ALL(gemmStridedBatched) MILLPOND_ALL(geqrfBatched) MILLPOND_ALL(getrfBatched)
MILLPOND_ALL(getrsBatched) MILLPOND_ALL(trsmBatched) MILLPOND_ALL(geam) MILLPOND_ALL(getriBatched)
MILLPOND_ROUTINE(GemmBatchedEx)

const char* cublasGetStatusName(int status) { return status == kSuccess ? "success" : "failure"; }
const char* cublasGetStatusString(int status) { return cublasGetStatusName(status); }

}  // extern "C"

MILLPOND_STUB(cublasGetMatrixAsync) MILLPOND_STUB(cublasSetMatrixAsync)
MILLPOND_STUB(cublasGetVectorAsync) MILLPOND_STUB(cublasSetVectorAsync)
// clang-format on

}  // namespace millpond::emulator::cublas
