#pragma once

#include "bindings/cli/doctor/machine/driver.h"

namespace millpond::doctor {

// Lists every copy of the CUDA runtime, cuBLAS and cuDNN. Checks the copies that a program would
// load for compatibility with one another, the driver and the GPUs.
void CheckLibraries(const Driver& driver, Timeout timeout, Report& report);

}  // namespace millpond::doctor
