// The emulated NVML: device enumeration and per-process memory usage.
#include "allocator/driver/nvml.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "bench/emulator/emulator.h"
#include "bench/emulator/stubs.h"

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNoPermission = 4;
constexpr int kNotFound = 6;
constexpr int kInsufficientSize = 7;
constexpr unsigned long long kNotAvailable = ~0ULL;
constexpr std::uintptr_t kMigHandleFlag = 1U << 16U;
constexpr unsigned int kHostPidOffset = 1U << 22U;  // The kernel's maximum process id.

using millpond::emulator::Deployment;

// nvmlProcessInfo_v1_t.
struct ProcessInfoV1 {
  unsigned int pid;
  unsigned long long used_bytes;
};

template <typename Info>
int ListProcesses(void* device, unsigned int* count, Info* processes,
                  bool lists_mps_clients = false) {
  const Deployment deployment = MillpondEmulator()->GetDeployment();
  const auto handle = reinterpret_cast<std::uintptr_t>(device);
  if (deployment == Deployment::kMig && (handle & kMigHandleFlag) == 0) return kNoPermission;
  if (lists_mps_clients != (deployment == Deployment::kMps)) {
    *count = 0;
    return kSuccess;
  }
  const unsigned int pid_offset = deployment == Deployment::kPidNamespace ? kHostPidOffset : 0;
  const auto ordinal = static_cast<int>((handle & ~kMigHandleFlag) - 1);
  auto usages = MillpondEmulator()->ListOtherProcesses(ordinal);
  usages.push_back(
      {getpid(), MillpondEmulator()->ReadProcessBytes(ordinal).value_or(kNotAvailable)});
  const bool is_buffer_sufficient = *count >= usages.size();
  *count = usages.size();
  if (!is_buffer_sufficient) return kInsufficientSize;
  std::ranges::transform(usages, processes, [&](const auto& process) {
    return Info{static_cast<unsigned int>(process.pid) + pid_offset, process.bytes};
  });
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return kSuccess; }
int nvmlInit() { return kSuccess; }
int nvmlShutdown() { return kSuccess; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }
int nvmlDeviceGetCount_v2(int* count) { return cuDeviceGetCount(count); }

// The first release for CUDA 13.0.
int nvmlSystemGetDriverVersion(char* version, unsigned int length) {
  return std::snprintf(version, length, "580.65.06") < static_cast<int>(length) ? kSuccess
                                                                                : kInsufficientSize;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned int index, void** device) {
  CUdevice ordinal = 0;
  if (cuDeviceGet(&ordinal, static_cast<int>(index)) != CUDA_SUCCESS) return kInvalidArgument;
  *device = reinterpret_cast<void*>(std::uintptr_t{index} + 1);
  return kSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, void** device) {
  const char* bus = std::strchr(bus_id, ':');
  if (bus == nullptr) return kInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(std::strtoul(bus + 1, nullptr, 16), device);
}

int nvmlDeviceGetMigMode(void* /*device*/, unsigned int* current_mode, unsigned int* pending_mode) {
  *current_mode = *pending_mode = MillpondEmulator()->GetDeployment() == Deployment::kMig ? 1 : 0;
  return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* text, void** device) {
  if (text == nullptr || device == nullptr) return kInvalidArgument;
  const bool is_mig = MillpondEmulator()->GetDeployment() == Deployment::kMig;
  CUuuid uuid{};
  for (int ordinal = 0; cuDeviceGetUuid_v2(&uuid, ordinal) == CUDA_SUCCESS; ++ordinal) {
    std::string expected = is_mig ? "MIG" : "GPU";
    for (int i = 0; i < 16; ++i) {
      if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) expected += '-';
      const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
      for (const int digit : {byte / 16, byte % 16}) expected += "0123456789abcdef"[digit];
    }
    if (expected != text) continue;
    *device =
        reinterpret_cast<void*>((ordinal + std::uintptr_t{1}) | (is_mig ? kMigHandleFlag : 0));
    return kSuccess;
  }
  return kNotFound;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(void* device, unsigned int* count,
                                               millpond::internal::NvmlProcessInfo* processes) {
  return ListProcesses(device, count, processes, /*lists_mps_clients=*/true);
}

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned int* count,
                                         ProcessInfoV1* processes) {
  return ListProcesses(device, count, processes);
}
int nvmlDeviceGetComputeRunningProcesses_v3(void* device, unsigned int* count,
                                            millpond::internal::NvmlProcessInfo* processes) {
  return ListProcesses(device, count, processes);
}

}  // extern "C"

MILLPOND_STUB(nvmlDeviceGetNvLinkRemoteDeviceType)
MILLPOND_STUB(nvmlDeviceGetNvLinkRemotePciInfo_v2)
