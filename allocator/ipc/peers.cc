#include "allocator/ipc/peers.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "allocator/base/mutex.h"
#include "allocator/ipc/addresses.h"
#include "allocator/ipc/control_server.h"
#include "millpond/size.h"

namespace millpond::internal {
namespace {

// Each peer takes one of the job's descriptors during a request.
constexpr std::size_t kMaxPeerCount = 128;
// A discovery that takes this long has met thousands of sockets. Its result is reused for a
// multiple of its duration, which bounds the share of time that a repeated request spends on it.
constexpr std::chrono::milliseconds kSlowDiscoveryThreshold{10};
constexpr int kDiscoveryReuseFactor = 10;
// A peer that always responds just too late costs one timeout in this interval.
constexpr std::chrono::seconds kMinPeerRetryDelay{1};

struct Peer {
  ServerId id = 0;
  LocalSocket connection;
  bool is_response_pending = false;
  std::size_t releasable_bytes = 0;
};

// What earlier requests have learned about peers.
class PeerDirectory {
 public:
  static PeerDirectory& Get() {
    static PeerDirectory& directory = *new PeerDirectory;
    return directory;
  }

  // Connects to the responsive servers of this user on `device`.
  std::vector<Peer> ConnectToPeers(const DeviceUuid& device, Deadline deadline) {
    const Deadline start = Deadline::clock::now();
    const std::optional<std::vector<ServerId>> cached_ids = GetCachedIds(device);
    std::vector<Peer> peers;
    std::vector<ServerId> verified_ids;
    for (const ServerId id :
         cached_ids ? *cached_ids : ListServersOnDevice(device, start + (deadline - start) / 2)) {
      if (peers.size() == kMaxPeerCount || Deadline::clock::now() >= deadline) break;
      if (id == GetOwnServerId()) continue;
      if (!IsUnresponsive(id)) {
        LocalSocket connection = LocalSocket::Connect(FormatServerName(id));
        if (connection.GetPeerUserId() != GetEffectiveUserId()) continue;
        peers.push_back({id, std::move(connection)});
      }
      verified_ids.push_back(id);
    }
    const Deadline::duration duration = Deadline::clock::now() - start;
    if (!cached_ids && duration > kSlowDiscoveryThreshold) {
      const MutexLock lock(mutex_);
      discoveries_[device] = {std::move(verified_ids), start + kDiscoveryReuseFactor * duration};
    }
    return peers;
  }

  // Keeps the connection, which becomes readable once the peer runs again or ends. The shutdown
  // tells the peer to discard the request.
  void MarkUnresponsive(Peer& peer) {
    peer.connection.ShutDownSending();
    peer.is_response_pending = false;
    const MutexLock lock(mutex_);
    unresponsive_[peer.id] = {std::move(peer.connection),
                              Deadline::clock::now() + kMinPeerRetryDelay};
  }

 private:
  struct Discovery {
    std::vector<ServerId> ids;
    Deadline expiry;
  };
  struct UnresponsivePeer {
    LocalSocket connection;
    Deadline earliest_retry;
  };

  // Also forgets the unresponsive peers that have recovered or ended.
  std::optional<std::vector<ServerId>> GetCachedIds(const DeviceUuid& device) {
    const Deadline now = Deadline::clock::now();
    const MutexLock lock(mutex_);
    std::erase_if(unresponsive_, [&](const auto& entry) {
      return now >= entry.second.earliest_retry && entry.second.connection.WaitUntilReadable(now);
    });
    const Discovery& discovery = discoveries_[device];
    return now < discovery.expiry ? std::optional(discovery.ids) : std::nullopt;
  }

  bool IsUnresponsive(ServerId id) {
    const MutexLock lock(mutex_);
    return unresponsive_.contains(id);
  }

  Mutex mutex_;
  std::map<DeviceUuid, Discovery> discoveries_ ABSL_GUARDED_BY(mutex_);
  std::map<ServerId, UnresponsivePeer> unresponsive_ ABSL_GUARDED_BY(mutex_);
};

// The two steps of one request: how much each peer could release, then the release.
class ReleaseExchange {
 public:
  explicit ReleaseExchange(const PeerReleaseRequest& request) : request_(request) {}

  bool Run() {
    // The earlier steps end sooner, so that a stopped peer leaves the others time to release.
    const Deadline start = Deadline::clock::now();
    peers_ = PeerDirectory::Get().ConnectToPeers(request_.device, start + request_.timeout / 4);
    for (Peer& peer : peers_) SendRequest(peer, ReleasableRequest{request_.device});
    // A peer may release less than it reported. The next ones then make up the difference.
    while (released_bytes_ < request_.required_bytes &&
           Deadline::clock::now() < start + request_.timeout) {
      if (released_bytes_ + releasable_bytes_ < request_.required_bytes) {
        if (!ReceiveResponses(start + request_.timeout * 2 / 3)) break;
        continue;
      }
      SendReleaseRequests();
      while (std::ranges::any_of(releasing_peers_, &Peer::is_response_pending) &&
             ReceiveResponses(start + request_.timeout)) {
      }
    }
    return released_bytes_ > 0;
  }

 private:
  static void SendRequest(Peer& peer, IpcMessage message) {
    peer.is_response_pending = peer.connection.Send({SerializeMessage(std::move(message))});
  }

  // The largest caches first, so that few processes are disturbed.
  void SendReleaseRequests() {
    std::size_t missing_bytes = request_.required_bytes + request_.extra_bytes - released_bytes_;
    while (missing_bytes > 0 && releasable_bytes_ > 0) {
      Peer& peer = *std::ranges::max_element(peers_, {}, &Peer::releasable_bytes);
      const std::size_t bytes = std::min(missing_bytes, peer.releasable_bytes);
      missing_bytes -= bytes;
      releasable_bytes_ -= std::exchange(peer.releasable_bytes, 0);
      SendRequest(peer, ReleaseRequest{request_.device, bytes});
      releasing_peers_.push_back(&peer);
    }
  }

  // False if no response is pending, or at `deadline`.
  bool ReceiveResponses(Deadline deadline) {
    std::vector<Peer*> pending_peers;
    std::vector<const LocalSocket*> sockets;
    for (Peer& peer : peers_) {
      if (!peer.is_response_pending) continue;
      pending_peers.push_back(&peer);
      sockets.push_back(&peer.connection);
    }
    if (sockets.empty()) return false;
    const std::vector<std::size_t> readable = LocalSocket::WaitUntilReadable(sockets, deadline);
    for (const std::size_t index : readable) ReceiveResponse(*pending_peers[index]);
    if (!readable.empty()) return true;
    for (Peer* peer : pending_peers) PeerDirectory::Get().MarkUnresponsive(*peer);
    return false;
  }

  // Sizes are clamped, so that their sums cannot overflow.
  void ReceiveResponse(Peer& peer) {
    peer.is_response_pending = false;
    const std::optional<Packet> packet = peer.connection.Receive();
    const std::optional<IpcMessage> response = packet ? ParseMessage(packet->bytes) : std::nullopt;
    if (!response) return;
    if (std::ranges::count(releasing_peers_, &peer) != 0) {
      if (const auto* release = std::get_if<ReleaseResponse>(&*response)) {
        released_bytes_ += std::min<std::size_t>(release->bytes, kLargestRequest);
      }
    } else if (const auto* releasable = std::get_if<ReleasableResponse>(&*response)) {
      peer.releasable_bytes = std::min<std::size_t>(releasable->bytes, kLargestRequest);
      releasable_bytes_ += peer.releasable_bytes;
    }
  }

  const PeerReleaseRequest& request_;
  std::vector<Peer> peers_;
  std::vector<Peer*> releasing_peers_;  // Those that were sent a ReleaseRequest.
  std::size_t releasable_bytes_ = 0;    // The sum over the others.
  std::size_t released_bytes_ = 0;
};

}  // namespace

bool RequestReleaseFromPeers(const PeerReleaseRequest& request) {
  return ReleaseExchange(request).Run();
}

}  // namespace millpond::internal
