#include "allocator/driver/context.h"

#include <array>
#include <bit>

#include "absl/strings/str_format.h"
#include "allocator/base/causes.h"
#include "allocator/platform/process.h"
#include "millpond/error.h"

struct CUgreenCtx_st;  // Not in the cuda.h of CUDA 12.3 and earlier.

namespace millpond::internal {

Context::Context(int ordinal) {
  int count = 0;
  Check(Cuda().DeviceGetCount(&count), "cuDeviceGetCount");
  if (ordinal < 0 || ordinal >= count) {
    throw Error(ErrorCode::kInvalidArgument,
                absl::StrFormat("There is no GPU %d: the visible device count is %d. %s", ordinal,
                                count, FormatCauseTag(Cause::kWrongDevice)));
  }
  Check(Cuda().DeviceGet(&device_, ordinal), "cuDeviceGet");
  if (!CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, Cuda().DevicePrimaryCtxRetain(&handle_, device_),
                   "cuDevicePrimaryCtxRetain")) {
    throw Error(
        ErrorCode::kOutOfMemory,
        absl::StrFormat("GPU %d has too little free memory to create a CUDA context. List its "
                        "processes with nvidia-smi, then stop one or select another GPU. %s",
                        ordinal, FormatCauseTag(Cause::kOtherProcessesUseMemory)));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): here and below, the constructor loaded the driver.
Context::~Context() {
  if (IsCudaUsable()) Cuda().DevicePrimaryCtxRelease(device_);
}

Context::Memory Context::ReadMemory() {
  Memory memory;
  Check(Cuda().MemGetInfo(&memory.free, &memory.total), "cuMemGetInfo");
  return memory;
}

std::array<char, 16> Context::ReadUuid() const {
  CUuuid uuid{};
  Check(Cuda().DeviceGetUuid(&uuid, device_), "cuDeviceGetUuid");
  return std::bit_cast<std::array<char, 16>>(uuid);
}

std::string Context::ReadBusId() const {
  std::array<char, 32> bus_id{};
  Check(Cuda().DeviceGetPCIBusId(bus_id.data(), bus_id.size(), device_), "cuDeviceGetPCIBusId");
  return bus_id.data();
}

std::optional<std::size_t> Context::ReadProcessBytes() const {
  return nvml_process_.ReadBytes(
      device_, [this] { return ListProcesses().value_or(std::vector<GpuProcess>()); });
}

std::optional<std::vector<GpuProcess>> Context::ListProcesses() const {
  return ListNvmlProcesses(ReadBusId().c_str(), ReadUuid());
}

CUresult GetStreamContext(CUstream stream, CUcontext* context) {
  // The signature that also returns the green context, which earlier headers do not declare.
  constexpr int kVersion = 12050;
  using Function = CUresult (*)(CUstream, CUcontext*, CUgreenCtx_st**);
  static const Function get_contexts =
      GetDriverVersion() >= kVersion
          ? reinterpret_cast<Function>(FindCall("cuStreamGetCtx", kVersion))
          : nullptr;
  CUgreenCtx_st* green_context = nullptr;
  return get_contexts != nullptr ? get_contexts(stream, context, &green_context)
                                 : Cuda().StreamGetCtx(stream, context);
}

ContextScope::ContextScope(CUcontext context) {
  Check(Cuda().CtxGetCurrent(&previous_), "cuCtxGetCurrent");
  if (previous_ == context) return;
  Check(Cuda().CtxSetCurrent(context), "cuCtxSetCurrent");
  has_switched_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape)
ContextScope::~ContextScope() {
  if (has_switched_) Cuda().CtxSetCurrent(previous_);
}

DriverScope::DriverScope(const Context& context) : context_(context) {
  Check(Cuda().ThreadExchangeStreamCaptureMode(&mode_), "cuThreadExchangeStreamCaptureMode");
}

// NOLINTNEXTLINE(bugprone-exception-escape)
DriverScope::~DriverScope() { Cuda().ThreadExchangeStreamCaptureMode(&mode_); }

}  // namespace millpond::internal
