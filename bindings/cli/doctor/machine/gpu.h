#pragma once

#include "bindings/cli/doctor/machine/driver.h"

namespace millpond::doctor {

// Reads a GPU's properties and per-process memory usage. If `is_driver_supported`, also makes a
// test allocation.
Gpu CheckGpu(int ordinal, bool is_driver_supported, Timeout timeout, Report& report);

}  // namespace millpond::doctor
