#pragma once

#include <string>
#include <vector>

#include "bindings/cli/doctor/machine/subprocess.h"

namespace millpond::doctor {

struct Gpu {
  int ordinal = 0;
  int capability = 0;  // 10 * major + minor.
  // The test allocation succeeded, so a library failure on this GPU is the library's.
  bool is_usable = false;
  std::size_t free_bytes = 0;
};

struct Driver {
  int cuda_version = 0;  // 1000 * major + 10 * minor, or 0 with no driver.
  std::vector<Gpu> gpus;
};

using internal::FormatCudaVersion;
std::string FormatCapability(int capability);

// Checks the driver and each visible GPU, and appends the results to `report`.
Driver CheckDriver(Timeout timeout, Report& report);

}  // namespace millpond::doctor
