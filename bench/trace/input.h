#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/strings/string_view.h"

struct gzFile_s;

namespace millpond::bench {

using Text = absl::string_view;

// Returns the first 40 bytes of `text`, escaped and quoted for an error message.
std::string Quote(Text text);

// A buffered sequential reader of a file or pipe, which may be compressed with gzip. Throws Error
// (kInvalidArgument).
class Input {
 public:
  // "-" is the standard input.
  explicit Input(std::string path);

  const std::string& path() const { return path_; }
  std::size_t offset() const { return discarded_bytes_ + start_; }
  // 0 for a pipe or a compressed file.
  std::size_t file_size() const { return file_size_; }

  // Returns at least `min_bytes`, or the rest of the file. Invalidates earlier results.
  Text Peek(std::size_t min_bytes) {
    while (buffer_.size() - start_ < min_bytes && !is_at_end_) ReadChunk();
    return {buffer_.data() + start_, buffer_.size() - start_};
  }
  // `bytes` must not exceed the size that Peek last returned.
  void Skip(std::size_t bytes) { start_ += bytes; }

 private:
  void ReadChunk();

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  bool is_at_end_ = false;
  std::string buffer_;
  std::size_t file_size_ = 0;
  std::size_t compressed_size_ = 0;  // 0 unless it is a regular, compressed file.
  std::size_t start_ = 0;
  std::size_t discarded_bytes_ = 0;
};

}  // namespace millpond::bench
