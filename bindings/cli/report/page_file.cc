#include "bindings/cli/report/page_file.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"

namespace millpond::bench {

namespace fs = std::filesystem;

PageFile::PageFile(std::string path, const std::string& input_path) : path_(std::move(path)) {
  std::error_code ignored_error;
  if (fs::equivalent(path_, input_path == "-" ? "/dev/stdin" : input_path, ignored_error)) {
    ThrowInvalidArgument(path_ + " is the input trace. Pass a different path to --output.");
  }
  if (path_.empty() || fs::is_directory(path_, ignored_error)) {
    ThrowInvalidArgument(
        absl::StrFormat("--output='%s' is not a file name. Pass one such as page.html.", path_));
  }
  if (!fs::is_directory(fs::absolute(path_).parent_path(), ignored_error)) {
    ThrowInvalidArgument(absl::StrFormat("Cannot write %s: its directory does not exist.", path_));
  }
  // A trace that is read from a pipe has no known path, so protect every non-HTML file.
  const std::string target = fs::canonical(path_, ignored_error);
  if (fs::is_regular_file(target, ignored_error) && !fs::is_empty(target, ignored_error) &&
      !absl::EndsWithIgnoreCase(target, ".html") && !absl::EndsWithIgnoreCase(target, ".htm")) {
    ThrowInvalidArgument(path_ + " exists, and a report replaces only an .html file.");
  }
}

void PageFile::Write(const std::string& page) const {
  std::ofstream file(path_, std::ios::binary);
  if (!(file << page << std::flush)) {
    ThrowInvalidArgument(absl::StrFormat("Cannot write %s: %s.", path_, std::strerror(errno)));
  }
}

}  // namespace millpond::bench
