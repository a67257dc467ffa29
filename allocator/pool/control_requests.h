#pragma once

#include "allocator/ipc/protocol.h"

namespace millpond::internal {

// Serves the requests of millpond/control.h on the control socket's thread. It never synchronizes
// the device, which could invalidate a graph capture or wait for a hung kernel.
IpcMessage HandleControlRequest(const IpcMessage& request);

}  // namespace millpond::internal
