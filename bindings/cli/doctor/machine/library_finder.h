// Finds the installed copies of the CUDA libraries.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "bindings/cli/doctor/machine/subprocess.h"

namespace millpond::doctor {

// The first four are in order of load precedence.
enum class Origin { kCudnnOverride, kPreloaded, kLibraryPath, kSystem, kPip, kConda, kToolkit };

Text GetOriginName(Origin origin);

struct LibraryFile {
  std::filesystem::path path;
  Origin origin;
  std::string soname;  // Only copies with the same soname can replace each other.
  int major = 0;
};

class LibraryFinder {
 public:
  // Runs the first python3 on PATH to find its package directories.
  explicit LibraryFinder(Timeout timeout);

  // Returns the copies of `stem`, such as "libcudnn", ordered by origin. Symbolic links to one file
  // count once.
  std::vector<LibraryFile> FindCopies(const std::string& stem) const;

 private:
  void AddDirectory(const std::filesystem::path& directory, Origin origin);

  std::vector<std::pair<std::filesystem::path, Origin>> files_;
};

}  // namespace millpond::doctor
