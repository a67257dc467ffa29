// The emulated cuDNN layers other than convolutions. They access their tensors and need no
// workspace.
#include "bench/emulator/cudnn_model.h"

namespace millpond::emulator {
namespace {

int ReturnZeroSize(std::size_t* bytes) {
  *bytes = 0;
  return cudnn::STATUS_SUCCESS;
}

}  // namespace

extern "C" {

int cudnnActivationForward(CudnnHandle* handle, int* /*activation*/, const void* /*alpha*/,
                           Tensor* x, const void* x_data, const void* /*beta*/, Tensor* y,
                           void* y_data) {
  return LaunchKernels(*handle, {x->MakeAccess(x_data, false), y->MakeAccess(y_data, true)});
}

int cudnnActivationBackward(CudnnHandle* handle, int* /*activation*/, const void* /*alpha*/,
                            Tensor* y, const void* y_data, Tensor* dy, const void* dy_data,
                            Tensor* x, const void* x_data, const void* /*beta*/, Tensor* dx,
                            void* dx_data) {
  return LaunchKernels(*handle, {y->MakeAccess(y_data, false), dy->MakeAccess(dy_data, false),
                                 x->MakeAccess(x_data, false), dx->MakeAccess(dx_data, true)});
}

int cudnnSoftmaxForward(CudnnHandle* handle, int /*algorithm*/, int /*mode*/, const void* /*alpha*/,
                        Tensor* x, const void* x_data, const void* /*beta*/, Tensor* y,
                        void* y_data) {
  return LaunchKernels(*handle, {x->MakeAccess(x_data, false), y->MakeAccess(y_data, true)});
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(CudnnHandle* /*handle*/, int /*mode*/,
                                                             int /*operations*/, Tensor* /*x*/,
                                                             Tensor* /*z*/, Tensor* /*y*/,
                                                             Tensor* /*scale*/, int* /*activation*/,
                                                             std::size_t* bytes) {
  return ReturnZeroSize(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(CudnnHandle* /*handle*/, int /*mode*/,
                                                      int /*operations*/, Tensor* /*x*/,
                                                      Tensor* /*y*/, Tensor* /*dy*/, Tensor* /*dz*/,
                                                      Tensor* /*dx*/, Tensor* /*scale*/,
                                                      int* /*activation*/, std::size_t* bytes) {
  return ReturnZeroSize(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(CudnnHandle* /*handle*/, int /*mode*/,
                                                         int /*operations*/, int* /*activation*/,
                                                         Tensor* /*x*/, std::size_t* bytes) {
  return ReturnZeroSize(bytes);
}

// These three signatures omit the parameters after the last tensor that they access.
int cudnnBatchNormalizationForwardInference(CudnnHandle* handle, int /*mode*/,
                                            const void* /*alpha*/, const void* /*beta*/, Tensor* x,
                                            const void* x_data, Tensor* y, void* y_data) {
  return LaunchKernels(*handle, {x->MakeAccess(x_data, false), y->MakeAccess(y_data, true)});
}

int cudnnBatchNormalizationForwardTrainingEx(CudnnHandle* handle, int /*mode*/, int /*operations*/,
                                             const void* /*alpha*/, const void* /*beta*/, Tensor* x,
                                             const void* x_data, Tensor* /*z*/,
                                             const void* /*z_data*/, Tensor* y, void* y_data) {
  return LaunchKernels(*handle, {x->MakeAccess(x_data, false), y->MakeAccess(y_data, true)});
}

int cudnnBatchNormalizationBackwardEx(CudnnHandle* handle, int /*mode*/, int /*operations*/,
                                      const void* /*alpha*/, const void* /*beta*/,
                                      const void* /*scale_alpha*/, const void* /*scale_beta*/,
                                      Tensor* x, const void* x_data, Tensor* /*y*/,
                                      const void* /*y_data*/, Tensor* dy, const void* dy_data,
                                      Tensor* /*dz*/, void* /*dz_data*/, Tensor* dx,
                                      void* dx_data) {
  return LaunchKernels(*handle, {x->MakeAccess(x_data, false), dy->MakeAccess(dy_data, false),
                                 dx->MakeAccess(dx_data, true)});
}

}  // extern "C"
}  // namespace millpond::emulator
