// The emulated driver's green contexts. Each is a group of streams within a primary context, with
// its own default stream. Kernels compute nothing, so the share of multiprocessors has no effect.
#include "bench/emulator/machine.h"

#if CUDA_VERSION >= 12050

namespace millpond::emulator {
namespace {

// For compute capability 8.x.
constexpr unsigned kMinPartitionSmCount = 4;
constexpr unsigned kPartitionSmAlignment = 2;

// A green context's handle has the value of the context that it converts to.
int GetNumber(CUgreenCtx handle) {
  return GetGreenContextNumber(reinterpret_cast<CUcontext>(handle));
}

CUdevResource MakeSmResource(unsigned sm_count) {
  CUdevResource resource{};
  resource.type = sm_count > 0 ? CU_DEV_RESOURCE_TYPE_SM : CU_DEV_RESOURCE_TYPE_INVALID;
  resource.sm.smCount = sm_count;
  return resource;
}

}  // namespace

extern "C" {

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* resource, CUdevResourceType type) {
  if (type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_RESOURCE_TYPE;
  int sm_count = 0;
  const CUresult result =
      cuDeviceGetAttribute(&sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  *resource = MakeSmResource(sm_count);
  return result;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource* result, unsigned int* nbGroups,
                                     const CUdevResource* input, CUdevResource* remaining,
                                     unsigned int /*useFlags*/, unsigned int minCount) {
  if (input->type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_RESOURCE_TYPE;
  const unsigned total_count = input->sm.smCount;
  if (minCount > total_count) return CUDA_ERROR_INVALID_VALUE;
  const unsigned group_size =
      std::max(minCount + minCount % kPartitionSmAlignment, kMinPartitionSmCount);
  *nbGroups = std::min(result != nullptr ? *nbGroups : total_count, total_count / group_size);
  if (result != nullptr) std::fill_n(result, *nbGroups, MakeSmResource(group_size));
  if (remaining != nullptr) *remaining = MakeSmResource(total_count - *nbGroups * group_size);
  return CUDA_SUCCESS;
}

// A descriptor's value is its number of multiprocessors.
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* phDesc, CUdevResource* resources,
                                   unsigned int nbResources) {
  std::uintptr_t sm_count = 0;
  for (const CUdevResource& resource : std::span(resources, nbResources)) {
    if (resource.type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_RESOURCE_TYPE;
    sm_count += resource.sm.smCount;
  }
  *phDesc = reinterpret_cast<CUdevResourceDesc>(sm_count);
  return sm_count > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGreenCtxCreate(CUgreenCtx* phCtx, CUdevResourceDesc desc, CUdevice dev,
                          unsigned int flags) {
  if (desc == nullptr || flags != CU_GREEN_CTX_DEFAULT_STREAM) return CUDA_ERROR_INVALID_VALUE;
  CUcontext primary = nullptr;
  if (const CUresult result = cuDevicePrimaryCtxRetain(&primary, dev)) return result;
  return RunDriverCall([&](CallScope& call) {
    const int number = ++call->last_green_context;
    call->green_contexts[number] = {dev, call->streams.Create(dev, /*is_blocking=*/false, number)};
    *phCtx = reinterpret_cast<CUgreenCtx>(GetContextHandle(dev, number));
  });
}

CUresult cuGreenCtxDestroy(CUgreenCtx hCtx) {
  CUdevice device = 0;
  const CUresult result = RunDriverCall([&](CallScope& call) {
    const GreenContext& context = call.GetGreenContext(GetNumber(hCtx));
    device = context.device;
    call->streams.Destroy(context.default_stream);
    call->green_contexts.erase(GetNumber(hCtx));
  });
  return result == CUDA_SUCCESS ? cuDevicePrimaryCtxRelease(device) : result;
}

CUresult cuCtxFromGreenCtx(CUcontext* pContext, CUgreenCtx hCtx) {
  return RunDriverCall([&](CallScope& call) {
    *pContext = GetContextHandle(call.GetGreenContext(GetNumber(hCtx)).device, GetNumber(hCtx));
  });
}

CUresult cuGreenCtxStreamCreate(CUstream* phStream, CUgreenCtx greenCtx, unsigned int flags,
                                int priority) {
  return RunDriverCall([&](CallScope& call) {
    Require(flags == CU_STREAM_NON_BLOCKING);
    const int number = GetNumber(greenCtx);
    *phStream =
        call->streams.Create(call.GetGreenContext(number).device, /*is_blocking=*/false, number);
    call.stream(*phStream).priority = priority;
  });
}

CUresult cuStreamGetCtx_v2(CUstream hStream, CUcontext* pCtx, CUgreenCtx* pGreenCtx) {
  CUcontext context = nullptr;
  if (const CUresult result = cuStreamGetCtx(hStream, &context)) return result;
  if (pCtx != nullptr) *pCtx = GetContextHandle(GetContextDevice(context));
  if (pGreenCtx != nullptr)
    *pGreenCtx =
        GetGreenContextNumber(context) != 0 ? reinterpret_cast<CUgreenCtx>(context) : nullptr;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace millpond::emulator

#endif
