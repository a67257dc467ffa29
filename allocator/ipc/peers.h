// Requests to this user's other Millpond processes on a device.
#pragma once

#include <chrono>
#include <cstddef>

#include "allocator/ipc/protocol.h"
#include "allocator/platform/local_socket.h"

namespace millpond::internal {

// The longest that one allocation waits for other processes, over all its attempts.
inline constexpr std::chrono::milliseconds kPeerTimeout{500};

struct PeerReleaseRequest {
  DeviceUuid device{};
  std::size_t required_bytes = 0;  // Nothing is released unless the peers together have this much.
  std::size_t extra_bytes = 0;     // Released as well, if they have it.
  Deadline::duration timeout{};
};

// Returns whether a peer reports that it has released cache. A peer that times out is not asked
// again until it is running again. Call it with no lock held, since a peer may be asking this
// process at the same time.
bool RequestReleaseFromPeers(const PeerReleaseRequest& request);

}  // namespace millpond::internal
