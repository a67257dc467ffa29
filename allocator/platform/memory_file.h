// Anonymous files, which carry data that is too large for a packet.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "allocator/platform/local_socket.h"

namespace millpond::internal {

// Throws std::system_error.
FileDescriptor CreateMemoryFile(std::string_view content);

// Nothing unless `file` is an anonymous file of at most `max_bytes`. Reading any other kind of file
// could block.
std::optional<std::string> ReadMemoryFile(const FileDescriptor& file, std::size_t max_bytes);

}  // namespace millpond::internal
