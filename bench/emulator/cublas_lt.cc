// The emulated cuBLASLt. It has one matmul algorithm, which accesses only its workspace.
#include <array>

#include "bench/emulator/cublas.h"
#include "bench/emulator/stubs.h"

namespace millpond::emulator::cublas {
namespace {

// cublasLtMatmulHeuristicResult_t.
struct HeuristicResult {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_bytes;
  std::array<int, 6> state_and_reserved;
};

}  // namespace

extern "C" {

int cublasLtCreate(Handle** handle) { return CreateHandle(handle, 0); }
int cublasLtDestroy(Handle* handle) { return DestroyHandle(handle); }
std::size_t cublasLtGetVersion() { return 130'100; }

#define MILLPOND_DESCRIPTOR(name)                         \
  int cublasLt##name##Create(char** descriptor) {         \
    *descriptor = new char;                               \
    return kSuccess;                                      \
  }                                                       \
  int cublasLt##name##SetAttribute() { return kSuccess; } \
  int cublasLt##name##Destroy(const char* descriptor) {   \
    delete descriptor;                                    \
    return kSuccess;                                      \
  }
MILLPOND_DESCRIPTOR(MatmulDesc)
MILLPOND_DESCRIPTOR(MatmulPreference)
MILLPOND_DESCRIPTOR(MatrixLayout)

int cublasLtMatmulAlgoGetHeuristic(Handle* /*handle*/, void* /*operation*/, void* /*a*/,
                                   void* /*b*/, void* /*c*/, void* /*d*/, void* /*preference*/,
                                   int capacity, HeuristicResult* results, int* count) {
  if (capacity <= 0) return kInvalidValue;
  *results = {};
  *count = 1;
  return kSuccess;
}

int cublasLtMatmul(Handle* /*handle*/, void* /*operation*/, void* /*alpha*/, void* /*a*/,
                   void* /*a_layout*/, void* /*b*/, void* /*b_layout*/, void* /*beta*/, void* /*c*/,
                   void* /*c_layout*/, void* /*d*/, void* /*d_layout*/, void* /*algorithm*/,
                   void* workspace, std::size_t workspace_bytes, CUstream stream) {
  return LaunchKernels(stream, {MakeWorkspaceAccess(workspace, workspace_bytes)});
}

}  // extern "C"

// clang-format off
MILLPOND_STUB(cublasLtMatrixTransform) MILLPOND_STUB(cublasLtMatrixTransformDescCreate)
MILLPOND_STUB(cublasLtMatrixTransformDescDestroy)
MILLPOND_STUB(cublasLtMatmulAlgoCheck) MILLPOND_STUB(cublasLtMatmulAlgoConfigGetAttribute)
MILLPOND_STUB(cublasLtMatmulAlgoConfigSetAttribute) MILLPOND_STUB(cublasLtMatmulAlgoInit)
// clang-format on

}  // namespace millpond::emulator::cublas
