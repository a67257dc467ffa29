#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

namespace millpond::internal {

// The local port of an IPv4 or IPv6 socket, or 0 if it is not bound.
inline int ReadBoundPort(int socket_number) {
  sockaddr_in6 address{};  // The port has the same offset in sockaddr_in.
  socklen_t size = sizeof address;
  getsockname(socket_number, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace millpond::internal
