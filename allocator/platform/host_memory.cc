#include "allocator/platform/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "allocator/base/arithmetic.h"
#include "allocator/platform/process.h"
#include "millpond/size.h"

namespace millpond::internal {
namespace {

constexpr std::size_t kHugePageBytes = 2 * kMiB;

struct CgroupFiles {
  const char* controller;  // As in /proc/self/cgroup.
  const char* root;
  const char* limit;
  const char* usage;
  const char* file_cache_prefix;  // Of the keys in memory.stat.
};
constexpr CgroupFiles kCgroupV1 = {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                   "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2 = {"::", "/sys/fs/cgroup", "memory.max", "memory.current", ""};

// Returns the number after the word `key`, or the first word if `key` is empty.
std::optional<std::size_t> ReadNumberFromFile(const std::filesystem::path& path,
                                              const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The limit of every ancestor applies too.
std::size_t ReadAvailableCgroupBytes(const CgroupFiles& files, std::filesystem::path cgroup) {
  std::size_t available_bytes = std::numeric_limits<std::size_t>::max();
  for (;; cgroup = cgroup.parent_path()) {
    const std::filesystem::path directory = files.root / cgroup;
    if (const auto limit_bytes = ReadNumberFromFile(directory / files.limit)) {
      std::size_t used_bytes = ReadNumberFromFile(directory / files.usage).value_or(0);
      for (const char* list : {"active_file", "inactive_file"}) {
        const std::string key = std::string(files.file_cache_prefix) + list;
        used_bytes = SaturatingSubtract(
            used_bytes, ReadNumberFromFile(directory / "memory.stat", key).value_or(0));
      }
      available_bytes = std::min(available_bytes, SaturatingSubtract(*limit_bytes, used_bytes));
    }
    if (cgroup.empty()) return available_bytes;
  }
}

}  // namespace

std::byte* MapHostMemory(std::size_t bytes) {
  void* mapping = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(mapping);
  const std::size_t prefix_bytes = RoundUp(address, kHugePageBytes) - address;
  std::byte* data = static_cast<std::byte*>(mapping) + prefix_bytes;
  if (prefix_bytes > 0) munmap(mapping, prefix_bytes);
  munmap(data + bytes, kHugePageBytes - prefix_bytes);
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTFORK);
  return data;
}

void UnmapHostMemory(std::byte* data, std::size_t bytes) { munmap(data, bytes); }

std::size_t ReadAvailableHostBytes() {
  const auto kibibytes = ReadNumberFromFile("/proc/meminfo", "MemAvailable:");
  std::size_t bytes = kibibytes ? *kibibytes * kKiB : GetHostMemoryBytes();
  std::ifstream cgroups("/proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    for (const CgroupFiles& files : {kCgroupV1, kCgroupV2}) {
      const std::string marker = std::string(files.controller) + "/";
      if (const std::size_t index = line.find(marker); index != std::string::npos) {
        bytes =
            std::min(bytes, ReadAvailableCgroupBytes(files, line.substr(index + marker.size())));
      }
    }
  }
  return bytes;
}

}  // namespace millpond::internal
