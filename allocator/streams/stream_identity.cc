#include "allocator/streams/stream_identity.h"

#include <atomic>

#include "absl/strings/str_format.h"
#include "millpond/error.h"

namespace millpond::internal {

bool IsCapturing(const Context& context, CUstream handle) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result =
      CallOnStream(context, handle, [&] { return Cuda().StreamIsCapturing(handle, &status); });
  return !CheckUnless(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, result, "cuStreamIsCapturing") ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

StreamIdentity IdentifyStream(const Context& context, CUstream handle) {
  if (IsCapturing(context, handle)) return {.handle = handle, .is_capturing = true};
  if (handle == CU_STREAM_PER_THREAD) return {.handle = handle, .key = GetThreadKey()};
  unsigned long long id = 0;
  Check(CallOnStream(context, handle, [&] { return Cuda().StreamGetId(handle, &id); }),
        "cuStreamGetId");
  return {.handle = handle, .key = {id, false}};
}

StreamKey GetThreadKey() {
  static std::atomic<std::uint64_t> thread_count = 0;
  thread_local const std::uint64_t thread_id = ++thread_count;
  return {thread_id, true};
}

const Context& PrimaryContexts::GetForDevice(int ordinal) {
  return ordinal == own_.device() ? own_ : others_.try_emplace(ordinal, ordinal).first->second;
}

const Context& PrimaryContexts::GetForThisThread() {
  CUdevice device = own_.device();
  CheckUnless(CUDA_ERROR_INVALID_CONTEXT, Cuda().CtxGetDevice(&device), "cuCtxGetDevice");
  return GetForDevice(device);
}

const Context& PrimaryContexts::GetForStream(CUstream handle) {
  if (IsDefaultStream(handle)) return own_;
  CUcontext stream_context = nullptr;
  Check(CallOnStream(own_, handle, [&] { return GetStreamContext(handle, &stream_context); }),
        "cuStreamGetCtx");
  if (stream_context == own_.handle()) return own_;
  const ContextScope scope(stream_context);
  CUdevice device = 0;
  Check(Cuda().CtxGetDevice(&device), "cuCtxGetDevice");
  if (const Context& primary = GetForDevice(device); primary.handle() == stream_context)
    return primary;
  throw Error(ErrorCode::kInvalidArgument,
              absl::StrFormat("Stream %p is not in the primary context of GPU %d, which Millpond "
                              "and the CUDA runtime use. Green contexts need a CUDA 12.5 driver.",
                              handle, device));
}

}  // namespace millpond::internal
