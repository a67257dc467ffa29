// Packet sockets between the processes of one network namespace. Names are in Linux's abstract
// namespace, so they leave no file behind. Any user can bind or connect to any name: only the
// peer's credentials identify it. A forked child inherits none of these sockets.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace millpond::internal {

using Deadline = std::chrono::steady_clock::time_point;
using UserId = std::uint32_t;

inline constexpr UserId kRootUserId = 0;
inline constexpr std::size_t kMaxPacketBytes = 16384;

UserId GetEffectiveUserId();

class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  int number() const { return number_; }
  bool is_open() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

struct Packet {
  std::string bytes;  // From 1 to kMaxPacketBytes.
  // Passing a descriptor needs no permission to trace the sender, unlike pidfd_getfd.
  FileDescriptor descriptor{};
};

// Only WaitUntilReadable blocks. A function that returns a socket returns a closed one on failure,
// whose error_number() is the errno value.
class LocalSocket {
 public:
  // Makes `name` visible to ListNames, and accepts no connection.
  static LocalSocket Bind(std::string_view name);
  static LocalSocket Listen(std::string_view name);
  // Fails with EAGAIN if the listener's backlog is full.
  static LocalSocket Connect(std::string_view name);

  // The bound names that start with `prefix`, without it. Stops early at `deadline`.
  static std::vector<std::string> ListNames(std::string_view prefix, Deadline deadline);

  // The indices of the sockets that have a packet, a connection to accept or an error. Empty at
  // `deadline`. Closed sockets are ignored.
  static std::vector<std::size_t> WaitUntilReadable(std::span<const LocalSocket* const> sockets,
                                                    Deadline deadline);
  bool WaitUntilReadable(Deadline deadline) const;

  LocalSocket() = default;
  LocalSocket(LocalSocket&& other) noexcept
      : number_(std::exchange(other.number_, -1)), error_number_(other.error_number_) {}
  LocalSocket& operator=(LocalSocket other) noexcept {
    std::swap(number_, other.number_);
    error_number_ = other.error_number_;
    return *this;
  }
  ~LocalSocket();

  bool is_open() const { return number_ >= 0; }
  int error_number() const { return error_number_; }

  // Fails with EAGAIN if no connection is queued.
  LocalSocket Accept() const;
  // The peer's effective user when it called Connect or Listen.
  std::optional<UserId> GetPeerUserId() const;
  // 0 if the peer is outside this PID namespace.
  std::optional<int> GetPeerProcessId() const;

  // False if the peer has closed the connection, or does not read its packets.
  bool Send(Packet packet) const;
  // Nothing if no packet is queued, or if it exceeds kMaxPacketBytes.
  std::optional<Packet> Receive() const;

  void ShutDownSending() const;
  bool HasPeerShutDown() const;

 private:
  template <typename Create>
  static LocalSocket Open(const Create& create);
  template <typename Call>
  static LocalSocket OpenWithAddress(std::string_view name, const Call& call);
  static LocalSocket MakeFailure(int error_number);

  int number_ = -1;
  int error_number_ = 0;
};

}  // namespace millpond::internal
