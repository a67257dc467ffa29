#include "allocator/platform/local_socket.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <memory>
#include <set>

#include "absl/base/thread_annotations.h"
#include "absl/strings/strip.h"
#include "allocator/base/mutex.h"

namespace millpond::internal {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

// A child that kept a listener open would leave clients waiting after its parent has died.
class OpenSockets {
 public:
  static OpenSockets& Get() {
    [[maybe_unused]] static const int status = [] {
      instance_ = new OpenSockets;
      return pthread_atfork(LockBeforeFork, UnlockInParent, CloseAllInChild);
    }();
    return *instance_;
  }

  // Returns the descriptor that `create` opens, or the negated errno value.
  template <typename Create>
  int Open(const Create& create) {
    const MutexLock lock(mutex_);
    const int number = create();
    if (number < 0) return -errno;
    numbers_.insert(number);
    return number;
  }

  void Close(int number) {
    const MutexLock lock(mutex_);
    if (numbers_.erase(number) != 0) close(number);
  }

 private:
  static void LockBeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { instance_->mutex_.lock(); }
  static void UnlockInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { instance_->mutex_.unlock(); }
  static void CloseAllInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (const int number : instance_->numbers_) close(number);
    // The mutex may have waiters that do not exist in the child, so it is not used again.
    instance_ = new OpenSockets{instance_};
  }

  explicit OpenSockets(const OpenSockets* inherited = nullptr) : inherited_(inherited) {}

  static inline OpenSockets* instance_ = nullptr;
  [[maybe_unused]] const OpenSockets* inherited_;  // Stays reachable for leak checkers.
  Mutex mutex_;
  std::set<int> numbers_ ABSL_GUARDED_BY(mutex_);
};

// Has space for exactly one descriptor, so the kernel closes any further ones.
struct PacketHeader : msghdr {
  explicit PacketHeader(std::string& bytes) : msghdr{}, payload{bytes.data(), bytes.size()} {
    msg_iov = &payload;
    msg_iovlen = 1;
    msg_control = control.data();
    msg_controllen = CMSG_LEN(sizeof(int));
  }
  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

std::optional<ucred> ReadPeerCredentials(int socket_number) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket_number, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

int GetMillisecondsUntil(Deadline deadline) {
  const auto remaining =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
  return static_cast<int>(std::clamp<std::int64_t>(remaining.count(), 0, INT_MAX));
}

}  // namespace

UserId GetEffectiveUserId() { return geteuid(); }

FileDescriptor::~FileDescriptor() {
  if (is_open()) close(number_);
}

LocalSocket::~LocalSocket() {
  if (is_open()) OpenSockets::Get().Close(number_);
}

LocalSocket LocalSocket::MakeFailure(int error_number) {
  LocalSocket failure;
  failure.error_number_ = error_number;
  return failure;
}

template <typename Create>
LocalSocket LocalSocket::Open(const Create& create) {
  const int result = OpenSockets::Get().Open(create);
  if (result < 0) return MakeFailure(-result);
  LocalSocket opened;
  opened.number_ = result;
  return opened;
}

template <typename Call>
LocalSocket LocalSocket::OpenWithAddress(std::string_view name, const Call& call) {
  // An abstract name starts with a zero byte.
  sockaddr_un address{.sun_family = AF_UNIX};
  if (name.size() >= sizeof address.sun_path) return MakeFailure(ENAMETOOLONG);
  name.copy(address.sun_path + 1, name.size());
  const socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  LocalSocket opened = Open([] { return socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0); });
  if (opened.is_open() &&
      call(opened.number_, reinterpret_cast<const sockaddr*>(&address), size) != 0) {
    return MakeFailure(errno);
  }
  return opened;
}

LocalSocket LocalSocket::Bind(std::string_view name) { return OpenWithAddress(name, bind); }

LocalSocket LocalSocket::Listen(std::string_view name) {
  LocalSocket bound = Bind(name);
  if (bound.is_open() && listen(bound.number_, SOMAXCONN) != 0) return MakeFailure(errno);
  return bound;
}

LocalSocket LocalSocket::Connect(std::string_view name) { return OpenWithAddress(name, connect); }

LocalSocket LocalSocket::Accept() const {
  return Open([this] { return accept4(number_, nullptr, nullptr, kSocketFlags); });
}

std::vector<std::string> LocalSocket::ListNames(std::string_view prefix, Deadline deadline) {
  std::vector<std::string> names;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> table(std::fopen("/proc/net/unix", "re"),
                                                              std::fclose);
  if (table == nullptr) return names;
  // The name is the last column, with '@' for its zero byte.
  const std::string column_start = std::string(" @").append(prefix);
  std::array<char, 256> buffer{};
  while (Deadline::clock::now() < deadline &&
         std::fgets(buffer.data(), buffer.size(), table.get()) != nullptr) {
    const std::string_view line(buffer.data());
    if (const std::size_t index = line.find(column_start); index != std::string_view::npos) {
      const std::string name(line.substr(index + column_start.size()));
      names.emplace_back(absl::StripSuffix(name, "\n"));
    }
  }
  return names;
}

std::vector<std::size_t> LocalSocket::WaitUntilReadable(std::span<const LocalSocket* const> sockets,
                                                        Deadline deadline) {
  // poll fails if it is given more entries than the descriptor limit.
  std::vector<pollfd> entries;
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < sockets.size(); ++index) {
    if (!sockets[index]->is_open()) continue;
    entries.push_back({.fd = sockets[index]->number_, .events = POLLIN});
    indices.push_back(index);
  }
  TEMP_FAILURE_RETRY(poll(entries.data(), entries.size(), GetMillisecondsUntil(deadline)));
  std::vector<std::size_t> readable;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].revents != 0) readable.push_back(indices[i]);
  }
  return readable;
}

bool LocalSocket::WaitUntilReadable(Deadline deadline) const {
  return !WaitUntilReadable(std::array{this}, deadline).empty();
}

std::optional<UserId> LocalSocket::GetPeerUserId() const {
  const std::optional<ucred> peer = ReadPeerCredentials(number_);
  return peer ? std::optional(peer->uid) : std::nullopt;
}

std::optional<int> LocalSocket::GetPeerProcessId() const {
  const std::optional<ucred> peer = ReadPeerCredentials(number_);
  return peer ? std::optional(peer->pid) : std::nullopt;
}

bool LocalSocket::Send(Packet packet) const {
  PacketHeader header(packet.bytes);
  if (packet.descriptor.is_open()) {
    const int number = packet.descriptor.number();
    cmsghdr* control = CMSG_FIRSTHDR(&header);
    control->cmsg_len = CMSG_LEN(sizeof number);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(control), &number, sizeof number);
  } else {
    header.msg_controllen = 0;
  }
  return TEMP_FAILURE_RETRY(sendmsg(number_, &header, MSG_NOSIGNAL)) > 0;
}

std::optional<Packet> LocalSocket::Receive() const {
  Packet packet{std::string(kMaxPacketBytes, '\0')};
  PacketHeader header(packet.bytes);
  const auto size = TEMP_FAILURE_RETRY(recvmsg(number_, &header, MSG_CMSG_CLOEXEC));
  if (size < 0) return std::nullopt;
  if (cmsghdr* control = CMSG_FIRSTHDR(&header); control != nullptr &&
                                                 control->cmsg_type == SCM_RIGHTS &&
                                                 control->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(control), sizeof number);
    packet.descriptor = FileDescriptor(number);
  }
  if (size == 0 || (header.msg_flags & MSG_TRUNC) != 0) return std::nullopt;
  packet.bytes.resize(size);
  return packet;
}

void LocalSocket::ShutDownSending() const { shutdown(number_, SHUT_WR); }

bool LocalSocket::HasPeerShutDown() const {
  pollfd entry{.fd = number_, .events = POLLRDHUP};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace millpond::internal
