// The client side of millpond/control.h.
#include <algorithm>
#include <map>
#include <system_error>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/base/mutex.h"
#include "allocator/base/text.h"
#include "allocator/diagnostics/snapshot_files.h"
#include "allocator/ipc/addresses.h"
#include "allocator/ipc/packets.h"
#include "allocator/platform/process_info.h"
#include "millpond/control.h"

namespace millpond {
namespace internal {
namespace {

using ProcessCondition = ProcessStatus::State;

// Bounds the time that forged socket names can cost.
constexpr std::chrono::seconds kServerDiscoveryTimeout{2};

struct ServerConnection {
  ServerId id = 0;
  int pid = 0;
  LocalSocket socket;
};

// Nothing if the server would reject this user, or is outside this PID namespace.
std::optional<ServerConnection> ConnectToServer(ServerId id) {
  LocalSocket socket = LocalSocket::Connect(FormatServerName(id));
  const UserId user = GetEffectiveUserId();
  const int pid = socket.GetPeerProcessId().value_or(0);
  if (pid == 0 || (user != kRootUserId && socket.GetPeerUserId() != user)) return std::nullopt;
  return ServerConnection{id, pid, std::move(socket)};
}

// One StatusRequest to every server.
class StatusQuery {
 public:
  explicit StatusQuery(const std::vector<int>& pids) : pids_(pids) {}

  std::vector<ProcessStatus> Run(std::chrono::milliseconds timeout) && {
    for (const ServerId id : ListServers(Deadline::clock::now() + kServerDiscoveryTimeout)) {
      SendRequest(id);
    }
    const Deadline deadline = Deadline::clock::now() + timeout;
    while (!pending_.empty() && ReceiveResponses(deadline)) {
    }
    for (ServerConnection& server : pending_) MarkUnanswered(std::move(server));
    std::vector<ProcessStatus> result;
    result.reserve(processes_.size());
    for (auto& [pid, process] : processes_) {
      if (IsSelected(pid)) result.push_back(std::move(process));
    }
    const MutexLock lock(GetUnanswered().mutex);
    GetUnanswered().servers = std::move(unanswered_);
    return result;
  }

 private:
  // The connections whose request has no response yet. Keeping them avoids another wait, and keeps
  // a periodic caller from filling the server's backlog.
  struct Unanswered {
    Mutex mutex;
    std::map<ServerId, ServerConnection> servers ABSL_GUARDED_BY(mutex);
  };
  static Unanswered& GetUnanswered() {
    static auto& unanswered = *new Unanswered;
    return unanswered;
  }
  static auto ExtractUnanswered(ServerId id) {
    Unanswered& unanswered = GetUnanswered();
    const MutexLock lock(unanswered.mutex);
    return unanswered.servers.extract(id);
  }

  bool IsSelected(int pid) const { return pids_.empty() || std::ranges::count(pids_, pid) > 0; }

  void SendRequest(ServerId id) {
    if (const auto earlier = ExtractUnanswered(id);
        earlier && !earlier.mapped().socket.WaitUntilReadable(Deadline::clock::now())) {
      MarkUnanswered(std::move(earlier.mapped()));
      return;
    }
    std::optional<ServerConnection> server = ConnectToServer(id);
    if (!server) return;
    const bool is_stopped = ReadProcessInfo(server->pid).is_stopped;
    if (!is_stopped && !IsSelected(server->pid)) return;
    if (!server->socket.Send({SerializeMessage(StatusRequest{})})) return;
    if (is_stopped) {
      MarkUnanswered(*std::move(server));
    } else {
      pending_.push_back(*std::move(server));
    }
  }

  // False at `deadline`.
  bool ReceiveResponses(Deadline deadline) {
    std::vector<const LocalSocket*> sockets;
    sockets.reserve(pending_.size());
    for (const ServerConnection& server : pending_) sockets.push_back(&server.socket);
    const std::vector<std::size_t> readable = LocalSocket::WaitUntilReadable(sockets, deadline);
    for (const std::size_t index : readable) {
      const ServerConnection server = std::move(pending_[index]);
      // An exiting process closes the connection.
      if (const auto packet = server.socket.Receive()) AddResponse(server.pid, *packet);
    }
    std::erase_if(pending_, [](const auto& server) { return !server.socket.is_open(); });
    return !readable.empty();
  }

  void AddResponse(int pid, const Packet& packet) {
    std::optional<IpcMessage> message = UnpackResponse(packet);
    ProcessStatus process{pid, ReadProcessInfo(pid).name, ProcessCondition::kIncompatible};
    if (auto* response = message ? std::get_if<StatusResponse>(&*message) : nullptr) {
      process.state = ProcessCondition::kRunning;
      process.pools = std::move(response->pools);
    }
    processes_.emplace(pid, std::move(process));
  }

  void MarkUnanswered(ServerConnection server) {
    const ProcessInfo info = ReadProcessInfo(server.pid);
    const ProcessCondition state = info.is_stopped || info.is_trace_stopped
                                       ? ProcessCondition::kStopped
                                       : ProcessCondition::kUnresponsive;
    processes_.emplace(server.pid, ProcessStatus{server.pid, info.name, state});
    const ServerId id = server.id;
    unanswered_.emplace(id, std::move(server));
  }

  const std::vector<int>& pids_;
  std::vector<ServerConnection> pending_;
  std::map<ServerId, ServerConnection> unanswered_;
  std::map<int, ProcessStatus> processes_;
};

LocalSocket ConnectToProcess(int pid) {
  for (const ServerId id : ListServers(Deadline::clock::now() + kServerDiscoveryTimeout)) {
    if (auto server = ConnectToServer(id); server && server->pid == pid) {
      return std::move(server->socket);
    }
  }
  ThrowInvalidArgument(absl::StrFormat(
      "Process %d does not exist, has created no Millpond pool, or belongs to another user. "
      "`millpond ps` lists the processes.",
      pid));
}

template <typename Response>
Response CallProcess(int pid, IpcMessage request, std::chrono::milliseconds timeout) {
  const auto make_state_error = [pid](const char* description) {
    return Error(ErrorCode::kProcessState, absl::StrFormat("Process %d %s", pid, description));
  };
  std::string bytes = SerializeMessage(std::move(request));
  if (bytes.size() > kMaxPacketBytes) {
    ThrowInvalidArgument(absl::StrFormat("The request exceeds %d bytes.", kMaxPacketBytes));
  }
  const LocalSocket socket = ConnectToProcess(pid);
  if (ReadProcessInfo(pid).is_stopped) {
    throw make_state_error("is stopped, so nothing was changed. Continue it with SIGCONT.");
  }
  if (socket.Send({std::move(bytes)}) &&
      !socket.WaitUntilReadable(Deadline::clock::now() + timeout)) {
    throw make_state_error(
        "did not respond within the timeout. If it has started the request, it will complete it.");
  }
  const std::optional<Packet> packet = socket.Receive();
  if (!packet) throw make_state_error("closed the connection, and is probably exiting.");
  std::optional<IpcMessage> message = UnpackResponse(*packet);
  if (auto* response = message ? std::get_if<Response>(&*message) : nullptr) {
    return std::move(*response);
  }
  if (const auto* error = message ? std::get_if<ErrorResponse>(&*message) : nullptr) {
    ThrowInvalidArgument(absl::StrFormat("Process %d: %s", pid, SanitizeText(error->message)));
  }
  throw make_state_error("runs another version of Millpond. Use that version's command.");
}

ControlResult ChangeProcess(int pid, IpcMessage request, std::chrono::milliseconds timeout) {
  auto response = CallProcess<StatusResponse>(pid, std::move(request), timeout);
  return {response.released_bytes,
          {.pid = pid, .name = ReadProcessInfo(pid).name, .pools = std::move(response.pools)}};
}

}  // namespace
}  // namespace internal

std::vector<ProcessStatus> ListProcesses(std::chrono::milliseconds timeout,
                                         const std::vector<int>& pids) {
  return internal::StatusQuery(pids).Run(timeout);
}

ControlResult SetProcessOptions(int pid, std::string_view text, std::chrono::milliseconds timeout) {
  return internal::ChangeProcess(pid, internal::SetOptionsRequest{std::string(text)}, timeout);
}

ControlResult TrimProcess(int pid, std::chrono::milliseconds timeout) {
  return internal::ChangeProcess(pid, internal::TrimRequest{}, timeout);
}

void WriteProcessSnapshot(int pid, std::optional<std::uint64_t> pool_id,
                          const std::filesystem::path& path, std::chrono::milliseconds timeout) {
  const auto response = internal::CallProcess<internal::SnapshotResponse>(
      pid, internal::SnapshotRequest{pool_id}, timeout);
  try {
    if (internal::WriteNewFile(path, response.text)) return;
  } catch (const std::system_error& error) {
    ThrowInvalidArgument(absl::StrFormat("Cannot write %s.", error.what()));
  }
  ThrowInvalidArgument(path.string() + " exists, and a snapshot does not overwrite files.");
}

}  // namespace millpond
