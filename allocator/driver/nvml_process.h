#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "allocator/driver/api.h"
#include "allocator/driver/nvml.h"

namespace millpond::internal {

// Finds this process in NVML's process list. In a PID namespace the list can hold the host's ids,
// which a process cannot query. The entry is then the one whose usage follows a probe allocation.
// Thread-safe.
class NvmlProcess {
 public:
  using Lister = std::function<std::vector<GpuProcess>()>;

  // Returns this process's memory on `device`, or nullopt if NVML does not report it.
  std::optional<std::size_t> ReadBytes(CUdevice device, const Lister& list_processes);

 private:
  std::optional<int> FindHostPid(CUdevice device, const Lister& list_processes);

  std::atomic<int> host_pid_ = 0;  // 0 until a probe finds it.
  std::atomic<int> probe_count_ = 0;
};

}  // namespace millpond::internal
