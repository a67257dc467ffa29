#pragma once

#include <functional>

#include "millpond/registration.h"

namespace millpond::internal {

// Calls `task` ten times a second, with a monotonic time in seconds. One thread runs all tasks and
// exits when there are none. Ending the registration waits for a call in progress.
Registration RunPeriodically(std::function<void(double time_seconds)> task);

}  // namespace millpond::internal
