// The socket names of control servers, and how a process finds the servers on a device.
//
// A server listens at a name that holds its random id. For each device that it uses, it also binds
// a marker name that holds the user, the device's UUID and that id. Anyone can forge a marker, so
// a client checks the credentials of the listener.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "allocator/ipc/protocol.h"
#include "allocator/platform/local_socket.h"

namespace millpond::internal {

using ServerId = std::uint64_t;

ServerId GenerateServerId();
std::string FormatServerName(ServerId id);
// Ends in a random suffix, so that no other user can bind it first.
std::string GenerateMarkerName(ServerId id, const DeviceUuid& device);

// The ids of every user's servers, each once. Stops early at `deadline`.
std::vector<ServerId> ListServers(Deadline deadline);
// The ids in this user's markers for `device`, each once. Stops early at `deadline`.
std::vector<ServerId> ListServersOnDevice(const DeviceUuid& device, Deadline deadline);

}  // namespace millpond::internal
