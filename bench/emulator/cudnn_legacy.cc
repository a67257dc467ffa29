// The emulated cuDNN's handles and legacy API.
#include <algorithm>
#include <string_view>

#include "bench/emulator/cudnn_model.h"

namespace millpond::emulator {
namespace {

using cudnn::STATUS_SUCCESS;

template <typename T>
int CreateObject(T** created) {
  *created = new T;
  return STATUS_SUCCESS;
}

template <typename T>
int DestroyObject(T* object) {
  delete object;
  return STATUS_SUCCESS;
}

int SetTensorDescriptor(Tensor* tensor, int type, int rank, const int* extents) {
  if (std::any_of(extents, extents + rank, [](int extent) { return extent <= 0; }))
    return cudnn::STATUS_BAD_PARAM;
  *tensor = {type, {extents, extents + rank}};
  return STATUS_SUCCESS;
}

// The three tensors of a legacy call, in argument order.
using Operands = std::array<const Tensor*, 3>;

Convolution MakeConvolution(std::size_t pass, const Operands& operands,
                            const ConvolutionWindow& window) {
  Convolution convolution{.pass = pass, .window = window};
  for (std::size_t i = 0; i < 3; ++i)
    convolution.tensors.at(cudnn::kLegacyOrder.at(pass).at(i)) = *operands.at(i);
  return convolution;
}

int ListAlgorithmPerformance(const Convolution& convolution, int capacity, int* count,
                             cudnn::AlgorithmPerformance* list) {
  if (!convolution.IsConsistent()) return cudnn::STATUS_BAD_PARAM;
  *count = 0;
  for (const Algorithm& algorithm : convolution.ListAlgorithms()) {
    if (*count == capacity) break;
    list[(*count)++] = {algorithm.number, STATUS_SUCCESS, -1, algorithm.workspace_bytes,
                        algorithm.is_deterministic ? 1 : 0};
  }
  return STATUS_SUCCESS;
}

template <typename Body>
int CallWithAlgorithm(const Convolution& convolution, int number, const Body& body) {
  if (!convolution.IsConsistent()) return cudnn::STATUS_BAD_PARAM;
  const std::vector<Algorithm> list = convolution.ListAlgorithms();
  const auto found = std::ranges::find(list, number, &Algorithm::number);
  return found != list.end() ? body(*found) : cudnn::STATUS_NOT_SUPPORTED;
}

int GetWorkspaceSize(const Convolution& convolution, int number, std::size_t* bytes) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return CallWithAlgorithm(convolution, number, [&](const Algorithm& algorithm) {
    *bytes = algorithm.workspace_bytes;
    return STATUS_SUCCESS;
  });
}

int RunConvolution(const CudnnHandle& handle, const Convolution& convolution, int number,
                   const std::array<const void*, 3>& operands, const void* workspace,
                   std::size_t bytes) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return CallWithAlgorithm(convolution, number, [&](const Algorithm& algorithm) {
    std::array<const void*, 3> data{};
    for (std::size_t i = 0; i < 3; ++i)
      data.at(cudnn::kLegacyOrder.at(convolution.pass).at(i)) = operands.at(i);
    return bytes < algorithm.workspace_bytes
               ? cudnn::STATUS_BAD_PARAM
               : convolution.RunConvolution(handle, algorithm, data, workspace);
  });
}

}  // namespace

extern "C" {

std::size_t cudnnGetVersion() { return MillpondEmulator()->GetLibraryModel().cudnn_version; }
std::size_t cudnnGetCudartVersion() {
  return MillpondEmulator()->GetLibraryModel().cudnn_cuda_version;
}
void cudnnGetLastErrorString(char* message, std::size_t capacity) {
  std::fill_n(message, capacity, '\0');
}

const char* cudnnGetErrorString(int status) {
#define MILLPOND_NAME(name, value) \
  if (status == (value) && std::string_view(#name).starts_with("STATUS_")) return "CUDNN_" #name;
  MILLPOND_CUDNN_VALUES(MILLPOND_NAME)
#undef MILLPOND_NAME
  return "CUDNN_UNKNOWN_STATUS";
}

int cudnnGetProperty(int property, int* value) {
  const auto version = static_cast<int>(cudnnGetVersion());
  *value = std::array{version / 10'000, version / 100 % 100, version % 100}.at(property);
  return STATUS_SUCCESS;
}

int cudnnCreate(CudnnHandle** handle) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  LibraryMemory memory;
  const CUresult result = memory.Allocate(MillpondEmulator()->GetLibraryModel().cudnn_handle_bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return cudnn::STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  if (result != CUDA_SUCCESS) return cudnn::STATUS_NOT_INITIALIZED;
  *handle = new CudnnHandle{memory};
  return STATUS_SUCCESS;
}

int cudnnDestroy(CudnnHandle* handle) {
  handle->memory.Free();
  return DestroyObject(handle);
}

int cudnnSetStream(CudnnHandle* handle, CUstream stream) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  handle->stream = stream;
  return STATUS_SUCCESS;
}

int cudnnGetStream(CudnnHandle* handle, CUstream* stream) {
  *stream = handle->stream;
  return STATUS_SUCCESS;
}

int cudnnCreateTensorDescriptor(Tensor** tensor) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return CreateObject(tensor);
}
int cudnnCreateFilterDescriptor(Tensor** filter) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return CreateObject(filter);
}
int cudnnCreateConvolutionDescriptor(ConvolutionWindow** window) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return CreateObject(window);
}
int cudnnCreateActivationDescriptor(int** activation) { return CreateObject(activation); }
int cudnnDestroyTensorDescriptor(Tensor* tensor) { return DestroyObject(tensor); }
int cudnnDestroyFilterDescriptor(Tensor* filter) { return DestroyObject(filter); }
int cudnnDestroyConvolutionDescriptor(ConvolutionWindow* window) { return DestroyObject(window); }
int cudnnDestroyActivationDescriptor(int* activation) { return DestroyObject(activation); }

int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int rank, const int* extents,
                               const int* /*strides*/) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return SetTensorDescriptor(tensor, type, rank, extents);
}
int cudnnSetTensor4dDescriptor(Tensor* tensor, int /*format*/, int type, int n, int c, int h,
                               int w) {
  return SetTensorDescriptor(tensor, type, 4, std::array{n, c, h, w}.data());
}
int cudnnSetFilterNdDescriptor(Tensor* filter, int type, int /*format*/, int rank,
                               const int* extents) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return SetTensorDescriptor(filter, type, rank, extents);
}
int cudnnSetConvolutionNdDescriptor(ConvolutionWindow* window, int rank, const int* padding,
                                    const int* stride, const int* dilation, int /*mode*/,
                                    int /*type*/) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  *window = {{padding, padding + rank}, {stride, stride + rank}, {dilation, dilation + rank}};
  return STATUS_SUCCESS;
}
int cudnnSetConvolutionGroupCount(ConvolutionWindow* /*window*/, int groups) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return groups > 0 ? STATUS_SUCCESS : cudnn::STATUS_BAD_PARAM;
}
int cudnnSetConvolutionMathType(ConvolutionWindow* /*window*/, int /*type*/) {
  if (MillpondEmulator()->ShouldFailLibraryCall()) return cudnn::STATUS_INTERNAL_ERROR;
  return STATUS_SUCCESS;
}
int cudnnSetActivationDescriptor(int* activation, int mode, int /*nan*/, double /*coefficient*/) {
  *activation = mode;
  return STATUS_SUCCESS;
}

#define MILLPOND_LEGACY_PASS(name, pass)                                                           \
  int cudnnGetConvolution##name##Algorithm_v7(CudnnHandle*, Tensor* a, Tensor* b,                  \
                                              ConvolutionWindow* window, Tensor* c, int capacity,  \
                                              int* count, cudnn::AlgorithmPerformance* list) {     \
    return ListAlgorithmPerformance(MakeConvolution(pass, {a, b, c}, *window), capacity, count,    \
                                    list);                                                         \
  }                                                                                                \
  int cudnnGetConvolution##name##WorkspaceSize(CudnnHandle*, Tensor* a, Tensor* b,                 \
                                               ConvolutionWindow* window, Tensor* c, int number,   \
                                               std::size_t* bytes) {                               \
    return GetWorkspaceSize(MakeConvolution(pass, {a, b, c}, *window), number, bytes);             \
  }                                                                                                \
  int cudnnConvolution##name(CudnnHandle* handle, const void*, Tensor* a, const void* a_data,      \
                             Tensor* b, const void* b_data, ConvolutionWindow* window, int number, \
                             void* workspace, std::size_t bytes, const void*, Tensor* c,           \
                             void* c_data) {                                                       \
    return RunConvolution(*handle, MakeConvolution(pass, {a, b, c}, *window), number,              \
                          {a_data, b_data, c_data}, workspace, bytes);                             \
  }
MILLPOND_LEGACY_PASS(Forward, 0)
MILLPOND_LEGACY_PASS(BackwardData, 1)
MILLPOND_LEGACY_PASS(BackwardFilter, 2)

}  // extern "C"
}  // namespace millpond::emulator
