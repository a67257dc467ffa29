#include "allocator/platform/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace millpond::internal {

FileDescriptor CreateMemoryFile(std::string_view content) {
  FileDescriptor file(memfd_create("millpond-response", MFD_CLOEXEC));
  while (file.is_open() && !content.empty()) {
    const auto size = TEMP_FAILURE_RETRY(write(file.number(), content.data(), content.size()));
    if (size <= 0) break;
    content.remove_prefix(size);
  }
  if (!file.is_open() || !content.empty()) {
    throw std::system_error(errno, std::generic_category(), "Cannot write an in-memory file");
  }
  return file;
}

std::optional<std::string> ReadMemoryFile(const FileDescriptor& file, std::size_t max_bytes) {
  struct stat status {};
  // Only in-memory files support seals.
  if (fcntl(file.number(), F_GET_SEALS) < 0 || fstat(file.number(), &status) != 0 ||
      static_cast<std::size_t>(status.st_size) > max_bytes) {
    return std::nullopt;
  }
  std::string content(status.st_size, '\0');
  for (std::size_t offset = 0; offset < content.size();) {
    const auto size =
        TEMP_FAILURE_RETRY(pread(file.number(), &content[offset], content.size() - offset, offset));
    if (size <= 0) return std::nullopt;
    offset += size;
  }
  return content;
}

}  // namespace millpond::internal
