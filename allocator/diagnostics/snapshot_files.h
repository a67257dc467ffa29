#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace millpond::internal {

// Returns false if the file exists. On failure it throws std::system_error and leaves no file.
bool WriteNewFile(const std::string& path, const std::string& text);

// Writes each snapshot to the configured path, because the latest failure is the one that ended the
// program. This process's first snapshot, which often shows the cause, and snapshots of other
// processes move to numbered names. A file that is not a snapshot is never overwritten.
class SnapshotFiles {
 public:
  SnapshotFiles(std::filesystem::path path, int device) : path_(std::move(path)), device_(device) {}

  // Returns the file name if it differs from the previous call's. On failure it throws
  // std::exception and leaves no partial file.
  std::optional<std::string> Write(const std::string& text);

 private:
  // Detects whether another process has modified a file.
  struct FileFingerprint {
    std::string path;
    std::uintmax_t size = 0;
    std::filesystem::file_time_type time;

    static FileFingerprint Read(const std::string& path);
    friend bool operator==(const FileFingerprint&, const FileFingerprint&) = default;
  };

  std::string FormatName(int number) const;
  void ArchiveSnapshot(const std::string& name, int number) const;

  std::filesystem::path path_;
  int device_;
  std::string previous_name_;
  std::optional<FileFingerprint>
      replaceable_;  // This process's latest snapshot, unless it is the first.
};

}  // namespace millpond::internal
