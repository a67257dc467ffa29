#include "allocator/diagnostics/snapshot_files.h"

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/base/formats.h"
#include "allocator/diagnostics/file_names.h"
#include "allocator/platform/file.h"
#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

namespace fs = std::filesystem;

// Bounds the disk usage of a job that restarts in a loop.
constexpr int kMaxSnapshotFileCount = 32;

bool IsSnapshotFile(const std::string& path) {
  const std::string expected = absl::StrCat(R"({"format":")", kSnapshotFormat, "\"");
  std::string prefix(expected.size(), '\0');
  std::error_code error;
  if (!fs::is_regular_file(fs::symlink_status(path, error))) return false;
  std::ifstream(path).read(prefix.data(), std::ssize(prefix));
  return prefix == expected;
}

}  // namespace

bool WriteNewFile(const std::string& path, const std::string& text) {
  UniqueFile file = CreateNewFile(path);
  if (file == nullptr && errno == EEXIST) return false;
  if (file == nullptr) throw std::system_error(errno, std::generic_category(), path);
  const bool is_complete = std::fwrite(text.data(), 1, text.size(), file.get()) == text.size();
  if (std::fclose(file.release()) == 0 && is_complete) return true;
  const int error = errno;
  std::remove(path.c_str());
  throw std::system_error(error, std::generic_category(), path);
}

SnapshotFiles::FileFingerprint SnapshotFiles::FileFingerprint::Read(const std::string& path) {
  std::error_code ignored_error;
  return {path, fs::file_size(path, ignored_error), fs::last_write_time(path, ignored_error)};
}

std::string SnapshotFiles::FormatName(int number) const {
  return FormatSharedFileName(fs::absolute(path_), device_, number);
}

// Does nothing if every numbered name is in use: the latest snapshot has priority.
void SnapshotFiles::ArchiveSnapshot(const std::string& name, int number) const {
  std::error_code error;
  while (++number <= kMaxSnapshotFileCount && !fs::copy_file(name, FormatName(number), error)) {
  }
}

std::optional<std::string> SnapshotFiles::Write(const std::string& text) {
  for (int number = 1; number <= kMaxSnapshotFileCount; ++number) {
    std::string name = FormatName(number);
    if (!WriteNewFile(name, text)) {
      if (!IsSnapshotFile(name)) continue;
      // Writes a temporary file first, so that a write error leaves the earlier snapshot intact.
      const std::string temporary_name = absl::StrCat(name, ".", GetProcessId(), ".part");
      if (!WriteNewFile(temporary_name, text)) continue;
      if (replaceable_ != FileFingerprint::Read(name)) ArchiveSnapshot(name, number);
      fs::rename(temporary_name, name);
    }
    if (!previous_name_.empty()) replaceable_ = FileFingerprint::Read(name);
    if (std::exchange(previous_name_, name) == name) return std::nullopt;
    return name;
  }
  throw std::runtime_error(absl::StrCat(FormatName(1), " to ", FormatName(kMaxSnapshotFileCount),
                                        " all exist; delete those that you do not need"));
}

}  // namespace millpond::internal
