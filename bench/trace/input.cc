#include "bench/trace/input.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxFileBytes = 4 * kGiB;
// Rejects a small file that would take long to reach kMaxFileBytes. Real traces expand less.
constexpr std::size_t kMaxCompressionRatio = 200;
constexpr std::size_t kMaxBytesAtAnyRatio = 64 * kMiB;
constexpr std::size_t kMinChunkBytes = kKiB;
constexpr std::size_t kMaxChunkBytes = 256 * kKiB;

}  // namespace

std::string Quote(Text text) {
  return absl::StrFormat("'%s'", absl::CHexEscape(text.substr(0, 40)));
}

Input::Input(std::string path)
    : path_(path == "-" ? "/dev/stdin" : std::move(path)),
      file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_)
    ThrowInvalidArgument(absl::StrFormat("Cannot read %s: %s.", path_, std::strerror(errno)));
  if (std::filesystem::is_directory(path_))
    ThrowInvalidArgument(path_ + " is a directory, not a trace.");
  if (std::filesystem::is_regular_file(path_)) file_size_ = std::filesystem::file_size(path_);
  if (file_size_ > kMaxFileBytes)
    ThrowInvalidArgument(path_ + " is too large: a trace is at most 4 GiB.");
  if (gzdirect(file_.get()) == 0) compressed_size_ = std::exchange(file_size_, 0);
}

void Input::ReadChunk() {
  buffer_.erase(0, start_);
  discarded_bytes_ += std::exchange(start_, 0);
  const std::size_t buffered_bytes = buffer_.size();
  // Chunk sizes grow, so that a small file is cheap to read and fuzzer inputs still cross chunk
  // boundaries.
  const std::size_t chunk_bytes =
      std::clamp(discarded_bytes_ + buffered_bytes, kMinChunkBytes, kMaxChunkBytes);
  buffer_.resize(buffered_bytes + chunk_bytes);
  const int read_bytes = gzread(file_.get(), &buffer_[buffered_bytes], chunk_bytes);
  is_at_end_ = std::cmp_less(read_bytes, chunk_bytes);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) ThrowInvalidArgument(std::strerror(errno));
  if (status != Z_OK && is_at_end_)
    ThrowInvalidArgument(status == Z_BUF_ERROR ? "the gzip data is truncated"
                                               : "the gzip data is corrupt");
  buffer_.resize(buffered_bytes + read_bytes);
  if (compressed_size_ > 0 &&
      discarded_bytes_ + buffer_.size() >
          std::max(kMaxBytesAtAnyRatio, kMaxCompressionRatio * compressed_size_)) {
    ThrowInvalidArgument(
        absl::StrFormat("the gzip data expands more than %d times. Decompress it with gunzip first",
                        kMaxCompressionRatio));
  }
  if (discarded_bytes_ + buffer_.size() > kMaxFileBytes)
    ThrowInvalidArgument("a trace is at most 4 GiB");
}

}  // namespace millpond::bench
