// Converts between messages and packets. A message above kMaxPacketBytes travels in an in-memory
// file, so the sender never waits for the receiver.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "allocator/ipc/protocol.h"
#include "allocator/platform/memory_file.h"
#include "millpond/size.h"

namespace millpond::internal {

inline Packet PackResponse(IpcMessage message) {
  std::string bytes = SerializeMessage(std::move(message));
  if (bytes.size() <= kMaxPacketBytes) return {std::move(bytes)};
  return {SerializeMessage(LargeResponse{}), CreateMemoryFile(bytes)};
}

inline std::optional<IpcMessage> UnpackResponse(const Packet& packet) {
  constexpr std::size_t kMaxResponseBytes = kGiB;
  std::optional<IpcMessage> message = ParseMessage(packet.bytes);
  if (!message || !std::holds_alternative<LargeResponse>(*message)) return message;
  return ParseMessage(ReadMemoryFile(packet.descriptor, kMaxResponseBytes).value_or(""));
}

}  // namespace millpond::internal
