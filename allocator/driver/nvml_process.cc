#include "allocator/driver/nvml_process.h"

#include <algorithm>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

// Other threads' allocations can invalidate a probe, so it is repeated up to this many times.
constexpr int kMaxProbeCount = 32;
constexpr std::size_t kMaxProbeGranules = 8;

std::optional<std::size_t> FindProcessBytes(const std::vector<GpuProcess>& processes, int pid) {
  const auto found = std::ranges::find(processes, pid, &GpuProcess::pid);
  return found != processes.end() && found->bytes != 0 ? found->bytes : std::nullopt;
}

// Returns the ids whose usage rises and falls with an allocation, or nullopt if that fails. The
// size is random, so that concurrent probes differ. Unlike cuMemFree, cuMemRelease does not
// synchronize the device.
std::optional<std::vector<int>> ProbeProcessIds(CUdevice device,
                                                const NvmlProcess::Lister& list_processes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  std::size_t granularity = 0;
  if (Cuda().MemGetAllocationGranularity(&granularity, &properties,
                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  const std::size_t probe_bytes = granularity * (1 + std::random_device()() % kMaxProbeGranules);
  const std::vector<GpuProcess> before = list_processes();
  CUmemGenericAllocationHandle handle = 0;
  if (Cuda().MemCreate(&handle, probe_bytes, &properties, 0) != CUDA_SUCCESS) return std::nullopt;
  absl::Cleanup release = [&] { Cuda().MemRelease(handle); };
  const std::vector<GpuProcess> during = list_processes();
  std::move(release).Invoke();
  const std::vector<GpuProcess> after = list_processes();

  std::vector<int> pids;
  for (const auto& [pid, bytes] : before) {
    if (bytes && FindProcessBytes(during, pid) == *bytes + probe_bytes &&
        FindProcessBytes(after, pid).value_or(0) == *bytes) {
      pids.push_back(pid);
    }
  }
  return pids;
}

}  // namespace

std::optional<std::size_t> NvmlProcess::ReadBytes(CUdevice device, const Lister& list_processes) {
  const std::vector<GpuProcess> processes = list_processes();
  if (host_pid_ == 0) {
    const int pid = GetProcessId();
    const bool has_usage = std::ranges::any_of(
        processes, [](const GpuProcess& process) { return process.bytes.has_value(); });
    if (!has_usage || std::ranges::count(processes, pid, &GpuProcess::pid) > 0)
      return FindProcessBytes(processes, pid);
    const std::optional<int> host_pid = FindHostPid(device, list_processes);
    if (!host_pid) return std::nullopt;
    host_pid_ = *host_pid;
  }
  return FindProcessBytes(processes, host_pid_);
}

// Requires two consecutive probes to match the same single process.
std::optional<int> NvmlProcess::FindHostPid(CUdevice device, const Lister& list_processes) {
  std::vector<int> previous_pids;
  for (; probe_count_ < kMaxProbeCount; ++probe_count_) {
    const std::optional<std::vector<int>> pids = ProbeProcessIds(device, list_processes);
    if (!pids) break;
    if (pids->size() == 1 && *pids == previous_pids) return pids->front();
    previous_pids = *pids;
  }
  return std::nullopt;
}

}  // namespace millpond::internal
