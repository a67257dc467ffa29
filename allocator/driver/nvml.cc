#include "allocator/driver/nvml.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "absl/strings/escaping.h"
#include "allocator/platform/shared_library.h"

namespace millpond::internal {
namespace {

constexpr unsigned long long kNotAvailable = ~0ULL;
constexpr unsigned int kMaxProcessCount = 1024;

using ListProcesses = int(void*, unsigned int*, NvmlProcessInfo*);

struct NvmlApi {
  int (*find_device)(const char*, void**) = nullptr;
  ListProcesses* list_compute_processes = nullptr;
  ListProcesses* list_graphics_processes = nullptr;
  int (*get_driver_version)(char*, unsigned int) = nullptr;
  ListProcesses* list_mps_processes = nullptr;
  int (*get_mig_mode)(void*, unsigned int*, unsigned int*) = nullptr;
  int (*find_device_by_uuid)(const char*, void**) = nullptr;
};

std::optional<NvmlApi> LoadNvml() {
  std::string error;
  const auto library = SharedLibrary::Open(std::array{std::string("libnvidia-ml.so.1")}, error);
  if (!library) return std::nullopt;
  const auto init = library->Find<int()>("nvmlInit_v2");
  const NvmlApi nvml{
      library->Find<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2"),
      library->Find<ListProcesses>("nvmlDeviceGetComputeRunningProcesses_v3"),
      library->Find<ListProcesses>("nvmlDeviceGetGraphicsRunningProcesses_v3"),
      library->Find<int(char*, unsigned int)>("nvmlSystemGetDriverVersion"),
      library->Find<ListProcesses>("nvmlDeviceGetMPSComputeRunningProcesses_v3"),
      library->Find<int(void*, unsigned int*, unsigned int*)>("nvmlDeviceGetMigMode"),
      library->Find<int(const char*, void**)>("nvmlDeviceGetHandleByUUID")};
  const bool is_usable = init != nullptr && nvml.find_device != nullptr &&
                         nvml.list_compute_processes != nullptr && init() == 0;
  return is_usable ? std::optional(nvml) : std::nullopt;
}

const std::optional<NvmlApi>& GetNvml() {
  static const std::optional<NvmlApi> nvml = LoadNvml();
  return nvml;
}

// Returns the device's handle, or null. A MIG parent's handle would need privileges, and would
// aggregate all instances.
void* FindNvmlDevice(const NvmlApi& nvml, const char* pci_bus_id,
                     const std::array<char, 16>& uuid) {
  void* device = nullptr;
  if (nvml.find_device(pci_bus_id, &device) != 0) return nullptr;
  unsigned int mig_mode = 0;
  unsigned int pending_mig_mode = 0;
  // A search by UUID can initialize other GPUs, so it is used only under MIG.
  if (nvml.get_mig_mode == nullptr || nvml.find_device_by_uuid == nullptr ||
      nvml.get_mig_mode(device, &mig_mode, &pending_mig_mode) != 0 || mig_mode == 0) {
    return device;
  }
  return nvml.find_device_by_uuid(("MIG-" + FormatUuid(uuid)).c_str(), &device) == 0 ? device
                                                                                     : nullptr;
}

// Skips processes that are in `processes` already: one can be in several of NVML's lists. Returns
// false if NVML fails.
bool AppendProcesses(void* device, ListProcesses* list, std::vector<GpuProcess>& processes) {
  unsigned int count = kMaxProcessCount;
  std::vector<NvmlProcessInfo> infos(count);
  if (list == nullptr || list(device, &count, infos.data()) != 0) return false;
  for (const NvmlProcessInfo& process : std::span(infos).first(count)) {
    const auto pid = static_cast<int>(process.pid);
    if (std::ranges::count(processes, pid, &GpuProcess::pid) > 0) continue;
    processes.push_back({pid});
    if (process.used_bytes != kNotAvailable) processes.back().bytes = process.used_bytes;
  }
  return true;
}

}  // namespace

std::string FormatUuid(const std::array<char, 16>& uuid) {
  std::string text = absl::BytesToHexString({uuid.data(), uuid.size()});
  for (const std::size_t index : {20, 16, 12, 8}) text.insert(index, 1, '-');
  return text;
}

std::optional<std::vector<GpuProcess>> ListNvmlProcesses(const char* pci_bus_id,
                                                         const std::array<char, 16>& uuid) {
  const std::optional<NvmlApi>& nvml = GetNvml();
  if (!nvml) return std::nullopt;
  void* device = FindNvmlDevice(*nvml, pci_bus_id, uuid);
  std::vector<GpuProcess> processes;
  if (device == nullptr || !AppendProcesses(device, nvml->list_compute_processes, processes))
    return std::nullopt;
  AppendProcesses(device, nvml->list_mps_processes, processes);
  AppendProcesses(device, nvml->list_graphics_processes, processes);
  return processes;
}

std::optional<std::string> ReadNvmlDriverVersion() {
  const std::optional<NvmlApi>& nvml = GetNvml();
  std::array<char, 80> version{};
  if (!nvml || nvml->get_driver_version == nullptr ||
      nvml->get_driver_version(version.data(), version.size()) != 0)
    return std::nullopt;
  return version.data();
}

}  // namespace millpond::internal
