#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace millpond::internal {

// The layout of nvmlProcessInfo_t for the _v3 functions. The toolkit's wheels have no nvml.h.
struct NvmlProcessInfo {
  unsigned int pid;
  unsigned long long used_bytes;
  unsigned int gpu_instance;
  unsigned int compute_instance;
};

struct GpuProcess {
  int pid = 0;
  std::optional<std::size_t> bytes;
};

// Returns a UUID's text without the prefix "GPU-" or "MIG-".
std::string FormatUuid(const std::array<char, 16>& uuid);

// Returns the compute, MPS and graphics processes of a CUDA device, or nullopt if NVML does not
// report them. For a MIG instance, `pci_bus_id` names the parent GPU and `uuid` the instance. The
// process ids may be those of the host's PID namespace.
std::optional<std::vector<GpuProcess>> ListNvmlProcesses(const char* pci_bus_id,
                                                         const std::array<char, 16>& uuid);

// Returns the driver version, such as "580.65.06".
std::optional<std::string> ReadNvmlDriverVersion();

}  // namespace millpond::internal
