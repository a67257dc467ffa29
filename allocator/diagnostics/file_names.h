#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace millpond::internal {

// Returns the candidate file name number `attempt`, counted from 1, when several processes or
// devices share `path`. job.csv becomes job.rank0.csv under torchrun, or job.gpu1.csv for device 1.
// The second attempt gives job.2.csv.
inline std::string FormatSharedFileName(const std::filesystem::path& path, int device,
                                        int attempt) {
  std::string name = path.parent_path() / path.stem();
  const char* rank = std::getenv("RANK");
  if (unsigned number = 0; rank != nullptr && absl::SimpleAtoi(rank, &number)) {
    absl::StrAppend(&name, ".rank", number);
  } else if (device != 0) {
    absl::StrAppend(&name, ".gpu", device);
  }
  if (attempt > 1) absl::StrAppend(&name, ".", attempt);
  return name + path.extension().string();
}

}  // namespace millpond::internal
