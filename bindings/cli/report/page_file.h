#pragma once

#include <string>

namespace millpond::bench {

// The report's output file. Both methods throw Error (kInvalidArgument).
class PageFile {
 public:
  // Validates `path` before the replay starts: its directory must exist, and it must not be the
  // input or an existing file other than HTML.
  PageFile(std::string path, const std::string& input_path);

  void Write(const std::string& page) const;

 private:
  std::string path_;
};

}  // namespace millpond::bench
