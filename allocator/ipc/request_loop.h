#pragma once

#include <functional>
#include <optional>

#include "allocator/platform/local_socket.h"

namespace millpond::internal {

// Returns the response, or nothing to close the connection.
using PacketHandler = std::function<std::optional<Packet>(const Packet& request)>;

// Serves the connections of this user and of root until the process ends, one packet at a time.
// It never waits for a single client.
[[noreturn]] void RunRequestLoop(const LocalSocket& listener, const PacketHandler& handler);

}  // namespace millpond::internal
