#include "allocator/ipc/control_server.h"

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "allocator/base/callback_list.h"
#include "allocator/base/errors.h"
#include "allocator/ipc/exports.h"
#include "allocator/ipc/packets.h"
#include "allocator/ipc/request_loop.h"
#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

// How long exit waits for the request that is being served.
constexpr std::chrono::seconds kServerExitTimeout{2};
// Counting releasable bytes blocks the pool's allocations. Reusing the count for this multiple of
// its duration bounds the share of time that a peer can take by repeating the request.
constexpr int kReleasableBytesReuseFactor = 50;

std::atomic<ServerId> own_server_id = 0;
std::atomic<std::uint64_t> last_pool_id = 0;

using EndpointList = CallbackList<std::function<void(const EndpointVisitor&)>>;

EndpointList& GetEndpoints() {
  static auto& endpoints = *new EndpointList;
  return endpoints;
}

Packet HandleRequest(const PageRequest& request) {
  std::optional<Packet> response;
  VisitEndpoints([&](PoolEndpoint& endpoint) {
    if (endpoint.id() == request.block.pool_id) response = ExportPage(endpoint.memory(), request);
  });
  if (!response) ThrowInvalidArgument("The block's pool has been destroyed.");
  return *std::move(response);
}

Packet HandleRequest(const ReleasableRequest& request) {
  ReleasableResponse response;
  VisitEndpoints([&](PoolEndpoint& endpoint) {
    response.bytes += endpoint.GetReleasableBytes(request.device);
  });
  return {SerializeMessage(response)};
}

Packet HandleRequest(const ReleaseRequest& request) {
  ReleaseResponse response;
  VisitEndpoints([&](PoolEndpoint& endpoint) {
    if (response.bytes >= request.bytes) return;
    response.bytes += endpoint.ReleaseCache(request.device, request.bytes - response.bytes);
  });
  return {SerializeMessage(response)};
}

Packet DispatchRequest(const Packet& packet, ControlHandler handler) {
  try {
    const std::optional<IpcMessage> request = ParseMessage(packet.bytes);
    if (!request)
      ThrowInvalidArgument("The message is malformed, or is from another version of Millpond.");
    const auto dispatch = [&](const auto& typed) {
      if constexpr (requires { HandleRequest(typed); }) {
        return HandleRequest(typed);
      } else {
        return PackResponse(handler(*request));
      }
    };
    return std::visit(dispatch, *request);
  } catch (const std::exception& error) {
    return {SerializeMessage(ErrorResponse{error.what()})};
  }
}

// Never destroyed, since its thread runs until the process ends.
class ControlServer {
 public:
  static ControlServer& Get() {
    static ControlServer& server = *new ControlServer;
    return server;
  }

  // Idempotent. After a failure, the next call tries again.
  void Start(const DeviceUuid& device, ControlHandler handler) {
    const MutexLock lock(start_mutex_);
    if (own_server_id == 0) {
      const ServerId id = GenerateServerId();
      const auto listener =
          std::make_shared<LocalSocket>(LocalSocket::Listen(FormatServerName(id)));
      if (!listener->is_open()) {
        throw std::system_error(listener->error_number(), std::generic_category(),
                                "Millpond cannot open its control socket");
      }
      StartBackgroundThread([this, listener, handler] {
        RunRequestLoop(*listener,
                       [&](const Packet& request) { return ServeRequest(request, handler); });
      });
      own_server_id = id;
    }
    if (LocalSocket& marker = markers_[device]; !marker.is_open()) {
      marker = LocalSocket::Bind(GenerateMarkerName(own_server_id, device));
    }
  }

 private:
  // Registered after the driver's own, so this handler runs before the driver shuts down.
  ControlServer() {
    std::atexit([] {
      if (IsCudaUsable()) Get().StopServing();
    });
  }

  std::optional<Packet> ServeRequest(const Packet& request, ControlHandler handler) {
    {
      const MutexLock lock(state_mutex_);
      if (is_exiting_) return std::nullopt;
      is_idle_ = false;
    }
    const absl::Cleanup finish = [this] {
      const MutexLock lock(state_mutex_);
      is_idle_ = true;
      became_idle_.notify_all();
    };
    return DispatchRequest(request, handler);
  }

  void StopServing() {
    const MutexLock lock(state_mutex_);
    is_exiting_ = true;
    became_idle_.wait_for(state_mutex_, kServerExitTimeout,
                          [this]()
                              ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_mutex_) { return is_idle_; });
  }

  Mutex start_mutex_;
  std::map<DeviceUuid, LocalSocket> markers_ ABSL_GUARDED_BY(start_mutex_);
  Mutex state_mutex_;
  std::condition_variable_any became_idle_;
  bool is_idle_ ABSL_GUARDED_BY(state_mutex_) = true;
  bool is_exiting_ ABSL_GUARDED_BY(state_mutex_) = false;
};

}  // namespace

void VisitEndpoints(const EndpointVisitor& visitor) {
  for (EndpointList::Id cursor = 0; GetEndpoints().CallNext(cursor, visitor);) {
  }
}

ServerId GetOwnServerId() { return own_server_id; }

PoolEndpoint::PoolEndpoint(PoolMemory& memory, CentralCache& cache, ControlHandler handler)
    : memory_(memory), cache_(cache), handler_(handler), id_(++last_pool_id) {}

void PoolEndpoint::Open() {
  ControlServer::Get().Start(memory_.device().uuid(), handler_);
  const MutexLock lock(registration_mutex_);
  if (registration_) return;
  registration_ = GetEndpoints().Add([this](const EndpointVisitor& visitor) { visitor(*this); });
}

void PoolEndpoint::TryOpen() {
  try {
    Open();
  } catch (const std::exception&) {
    // A seccomp filter, or the limit on descriptors or threads. Export reports it.
  }
}

void PoolEndpoint::Close() {
  std::optional<std::uint64_t> registration;
  {
    const MutexLock lock(registration_mutex_);
    registration.swap(registration_);
  }
  if (registration) GetEndpoints().Remove(*registration);
}

void PoolEndpoint::DisableDriverCalls() {
  const MutexLock lock(release_mutex_);
  allocation_count_when_disabled_ = cache_.GetUsage().allocation_count;
}

bool PoolEndpoint::AreDriverCallsDisabled() {
  return cache_.GetUsage().allocation_count == allocation_count_when_disabled_;
}

bool PoolEndpoint::RunIfDriverCallsEnabled(absl::FunctionRef<void()> body) {
  const MutexLock lock(release_mutex_);
  if (AreDriverCallsDisabled()) return false;
  body();
  return true;
}

bool PoolEndpoint::MayRelease(const DeviceUuid& device) {
  if (device != memory_.device().uuid() || memory_.device().is_host()) return false;
  return memory_.GetOptions().idle_seconds > 0 && !AreDriverCallsDisabled();
}

std::size_t PoolEndpoint::GetReleasableBytes(const DeviceUuid& device) {
  const MutexLock lock(release_mutex_);
  if (!MayRelease(device)) return 0;
  if (Deadline::clock::now() < releasable_bytes_expiry_) return releasable_bytes_;
  const Deadline start = Deadline::clock::now();
  releasable_bytes_ =
      std::min(memory_.CountReleasableBytes(/*is_automatic=*/true),
               SaturatingSubtract(cache_.reserved_bytes(), memory_.GetOptions().preallocate));
  releasable_bytes_expiry_ = start + kReleasableBytesReuseFactor * (Deadline::clock::now() - start);
  return releasable_bytes_;
}

std::size_t PoolEndpoint::ReleaseCache(const DeviceUuid& device, std::size_t bytes) {
  const MutexLock lock(release_mutex_);
  if (!MayRelease(device)) return 0;
  releasable_bytes_expiry_ = {};
  return memory_.ReleaseInBackground(bytes);
}

}  // namespace millpond::internal
