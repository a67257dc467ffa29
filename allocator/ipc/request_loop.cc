#include "allocator/ipc/request_loop.h"

#include <algorithm>
#include <cerrno>
#include <thread>

namespace millpond::internal {
namespace {

// Connections use the job's descriptors, so both their number and their lifetime are bounded.
constexpr std::size_t kMaxConnectionCount = 64;
constexpr std::chrono::seconds kIdleConnectionTimeout{5};
constexpr std::chrono::milliseconds kRetryDelayAfterError{50};

class RequestLoop {
 public:
  RequestLoop(const LocalSocket& listener, const PacketHandler& handler)
      : listener_(listener), handler_(handler) {}

  // False if a system call failed, as it does at the descriptor limit.
  bool RunOnce() {
    std::vector<const LocalSocket*> sockets;
    Deadline deadline = Deadline::max();
    for (const Connection& connection : connections_) {
      sockets.push_back(&connection.socket);
      deadline = std::min(deadline, connection.expiry);
    }
    sockets.push_back(&listener_);
    const std::vector<std::size_t> readable = LocalSocket::WaitUntilReadable(sockets, deadline);
    const Deadline now = Deadline::clock::now();
    bool has_new_connection = false;
    for (const std::size_t index : readable) {
      if (index == connections_.size()) {
        has_new_connection = true;
      } else {
        ServeRequest(connections_[index]);
      }
    }
    std::erase_if(connections_, [&](const Connection& connection) {
      return !connection.socket.is_open() || connection.expiry <= now;
    });
    return has_new_connection ? AcceptConnection() : !readable.empty() || now >= deadline;
  }

 private:
  struct Connection {
    LocalSocket socket;
    Deadline expiry;
  };

  void ServeRequest(Connection& connection) {
    // A client that has timed out no longer needs what it requested.
    const std::optional<Packet> request =
        connection.socket.HasPeerShutDown() ? std::nullopt : connection.socket.Receive();
    std::optional<Packet> response = request ? handler_(*request) : std::nullopt;
    if (!response || !connection.socket.Send(*std::move(response))) connection.socket = {};
    connection.expiry = Deadline::clock::now() + kIdleConnectionTimeout;
  }

  bool AcceptConnection() {
    LocalSocket socket = listener_.Accept();
    if (!socket.is_open()) return socket.error_number() == EAGAIN;
    const std::optional<UserId> user = socket.GetPeerUserId();
    if (user != GetEffectiveUserId() && user != kRootUserId) return true;
    if (connections_.size() == kMaxConnectionCount) {
      connections_.erase(std::ranges::min_element(connections_, {}, &Connection::expiry));
    }
    connections_.push_back({std::move(socket), Deadline::clock::now() + kIdleConnectionTimeout});
    return true;
  }

  const LocalSocket& listener_;
  const PacketHandler& handler_;
  std::vector<Connection> connections_;
};

}  // namespace

void RunRequestLoop(const LocalSocket& listener, const PacketHandler& handler) {
  RequestLoop loop(listener, handler);
  while (true) {
    try {
      if (loop.RunOnce()) continue;
    } catch (const std::exception&) {
      // Out of host memory. The client times out.
    }
    std::this_thread::sleep_for(kRetryDelayAfterError);
  }
}

}  // namespace millpond::internal
