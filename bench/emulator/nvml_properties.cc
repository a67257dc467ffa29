// The emulated NVML's device properties, which vLLM reads without initializing CUDA.
#include <cstdint>

#include "bench/emulator/emulator.h"

namespace millpond::emulator {
namespace {

// nvmlMemory_t.
struct NvmlMemory {
  unsigned long long total_bytes;
  unsigned long long free_bytes;
  unsigned long long used_bytes;
};

// The higher bits of a handle mark a MIG instance.
int ToOrdinal(void* device) {
  return static_cast<std::uint16_t>(reinterpret_cast<std::uintptr_t>(device)) - 1;
}

// NVML_SUCCESS or NVML_ERROR_INVALID_ARGUMENT.
int ToNvmlStatus(CUresult result) { return result == CUDA_SUCCESS ? 0 : 2; }

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned int /*flags*/) { return ToNvmlStatus(cuInit(0)); }

int nvmlDeviceGetName(void* device, char* name, unsigned int length) {
  return ToNvmlStatus(cuDeviceGetName(name, static_cast<int>(length), ToOrdinal(device)));
}

int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
  cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ToOrdinal(device));
  return ToNvmlStatus(
      cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ToOrdinal(device)));
}

int nvmlDeviceGetMemoryInfo(void* device, NvmlMemory* memory) {
  std::size_t total_bytes = 0;
  if (const CUresult result = cuDeviceTotalMem(&total_bytes, ToOrdinal(device)))
    return ToNvmlStatus(result);
  std::size_t used_bytes = MillpondEmulator()->ReadProcessBytes(ToOrdinal(device)).value_or(0);
  for (const ProcessUsage& other : MillpondEmulator()->ListOtherProcesses(ToOrdinal(device)))
    used_bytes += other.bytes;
  *memory = {total_bytes, total_bytes - used_bytes, used_bytes};
  return 0;
}

// Writes NVML_P2P_STATUS_OK or NVML_P2P_STATUS_NOT_SUPPORTED, whatever the capability.
int nvmlDeviceGetP2PStatus(void* device, void* peer, int /*capability*/, int* status) {
  int can_access = 0;
  const CUresult result = cuDeviceCanAccessPeer(&can_access, ToOrdinal(device), ToOrdinal(peer));
  *status = can_access != 0 ? 0 : 5;
  return ToNvmlStatus(result);
}

}  // extern "C"
}  // namespace millpond::emulator
