#include "bindings/cli/doctor/log/reader.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

constexpr std::size_t kChunkBytes = 256 * kKiB;

struct BinaryFormat {
  Text magic;
  Text name;
  Text decompress_command;
};

constexpr auto kBinaryFormats = std::to_array<BinaryFormat>({
    {"\x1f\x8b", "gzip", "zcat"},
    {"\x28\xb5\x2f\xfd", "zstd", "zstdcat"},
    {"\xfd\x37zXZ", "xz", "xzcat"},
    {"BZh9", "bzip2", "bzcat"},
    {"\x04\x22\x4d\x18", "lz4", "lz4cat"},
    {"PK\x03\x04", "zip", "unzip -p"},
    {"7z\xbc\xaf", "7z", "7z x -so"},
    {"\177ELF", "an executable"},
    {"\x89PNG", "an image"},
    {"\xff\xd8\xff", "an image"},
    {"%PDF-", "a PDF"},
});

void RejectBinaryFormats(Text prefix, const std::string& name) {
  if (prefix.size() >= 2 && prefix[0] == '\x80' && prefix[1] >= 2 && prefix[1] <= 5) {
    ThrowInvalidArgument(absl::StrCat(
        name, " is a pickle, such as a PyTorch memory snapshot, not a log. ", kReportAdvice));
  }
  for (const BinaryFormat& format : kBinaryFormats) {
    if (!absl::StartsWith(prefix, format.magic)) continue;
    if (format.decompress_command.empty())
      ThrowInvalidArgument(absl::StrCat(name, " is ", format.name, ", not a log."));
    ThrowInvalidArgument(absl::StrCat(name, " is compressed with ", format.name,
                                      ". Decompress it into a pipe: ", format.decompress_command,
                                      " FILE | millpond doctor -"));
  }
}

// Fills `buffer` except at the end of the input, so no chunk splits a UTF-16 code unit.
Text ReadChunk(int descriptor, const std::string& name, std::vector<char>& buffer) {
  std::size_t filled_bytes = 0;
  while (filled_bytes < buffer.size()) {
    const ssize_t read_bytes =
        read(descriptor, buffer.data() + filled_bytes, buffer.size() - filled_bytes);
    if (read_bytes == 0) break;
    if (read_bytes > 0) {
      filled_bytes += read_bytes;
    } else if (errno != EINTR) {
      ThrowInvalidArgument(absl::StrCat("Cannot read ", name, ": ", std::strerror(errno), "."));
    }
  }
  return {buffer.data(), filled_bytes};
}

// iconv needs modules that minimal containers lack. Surrogates produce invalid UTF-8.
Text ConvertUtf16ToUtf8(Text chunk, bool is_big_endian, std::vector<char>& buffer) {
  char* out = buffer.data();
  for (std::size_t i = 0; i + 1 < chunk.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(chunk[is_big_endian ? i : i + 1]) << 8 |
                          static_cast<unsigned char>(chunk[is_big_endian ? i + 1 : i]);
    if (unit < 0x80) {
      *out++ = static_cast<char>(unit);
      continue;
    }
    if (unit >= 0x800) *out++ = static_cast<char>(0xe0 | unit >> 12);
    *out++ = static_cast<char>((unit >= 0x800 ? 0x80 : 0xc0) | (unit >> 6 & 0x3f));
    *out++ = static_cast<char>(0x80 | (unit & 0x3f));
  }
  return {buffer.data(), static_cast<std::size_t>(out - buffer.data())};
}

}  // namespace

void ReadText(int descriptor, const std::string& name, const std::function<void(Text)>& on_chunk) {
  std::vector<char> raw(kChunkBytes);
  std::vector<char> decoded(2 * kChunkBytes);
  Text chunk = ReadChunk(descriptor, name, raw);
  RejectBinaryFormats(chunk, name);
  const bool is_big_endian = absl::StartsWith(chunk, "\xfe\xff");
  const bool is_utf16 = is_big_endian || absl::StartsWith(chunk, "\xff\xfe");
  for (bool is_first = true;; is_first = false) {
    Text text = is_utf16 ? ConvertUtf16ToUtf8(chunk, is_big_endian, decoded) : chunk;
    if (is_first && absl::StartsWith(text, "\xef\xbb\xbf")) text.remove_prefix(3);
    on_chunk(text);
    if (chunk.size() < raw.size()) return;
    chunk = ReadChunk(descriptor, name, raw);
  }
}

}  // namespace millpond::doctor
