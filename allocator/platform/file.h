#pragma once

#include <cstdio>
#include <memory>
#include <string>

namespace millpond::internal {

using UniqueFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// Creates `path` for writing, and closes it on exec. On failure it returns null and sets errno,
// to EEXIST if the file exists.
inline UniqueFile CreateNewFile(const std::string& path) {
  return {std::fopen(path.c_str(), "wxe"), std::fclose};
}

}  // namespace millpond::internal
