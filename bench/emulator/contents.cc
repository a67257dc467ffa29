#include "bench/emulator/contents.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "bench/emulator/violation_log.h"

namespace millpond::emulator {

Contents::~Contents() {
  if (file_ >= 0) close(file_);
}

bool Contents::IsUnwritten(std::size_t offset, std::size_t end) const {
  return file_ < 0 &&
         chunks_.lower_bound(offset / kChunkBytes * kChunkBytes) == chunks_.lower_bound(end);
}

void Contents::Read(std::size_t offset, std::span<std::byte> bytes) const {
  if (file_ >= 0) return Require(pread(file_, bytes.data(), bytes.size(), offset) >= 0);
  if (!bytes.empty()) std::memset(bytes.data(), 0, bytes.size());
  const std::size_t end = offset + bytes.size();
  for (auto it = chunks_.lower_bound(offset / kChunkBytes * kChunkBytes);
       it != chunks_.end() && it->first < end; ++it) {
    const std::size_t start = std::max(offset, it->first);
    std::copy_n(&it->second[start - it->first], std::min(end, it->first + kChunkBytes) - start,
                &bytes[start - offset]);
  }
}

std::size_t Contents::Write(std::size_t offset, std::span<const std::byte> bytes) {
  if (file_ >= 0) {
    Require(pwrite(file_, bytes.data(), bytes.size(), offset) >= 0);
    return 0;
  }
  static constexpr std::array<std::byte, kChunkBytes> kZeros{};
  const std::size_t initial_chunk_count = chunks_.size();
  while (!bytes.empty()) {
    const std::size_t chunk_offset = offset / kChunkBytes * kChunkBytes;
    const std::size_t count = std::min(bytes.size(), kChunkBytes - offset % kChunkBytes);
    if (chunks_.contains(chunk_offset) || std::memcmp(bytes.data(), kZeros.data(), count) != 0) {
      std::vector<std::byte>& chunk = chunks_[chunk_offset];
      chunk.resize(kChunkBytes);
      std::copy_n(bytes.data(), count, &chunk[offset % kChunkBytes]);
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
  return (chunks_.size() - initial_chunk_count) * kChunkBytes;
}

void Contents::Clear(std::size_t offset, std::size_t end) {
  if (file_ >= 0) {
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, end - offset);
  }
  for (auto it = chunks_.lower_bound(offset / kChunkBytes * kChunkBytes);
       it != chunks_.end() && it->first < end;) {
    const std::size_t start = std::max(offset, it->first);
    const std::size_t count = std::min(end, it->first + kChunkBytes) - start;
    std::fill_n(&it->second[start - it->first], count, std::byte{});
    it = count == kChunkBytes ? chunks_.erase(it) : std::next(it);
  }
}

int Contents::ExportFile() {
  if (file_ >= 0) return file_;
  file_ = memfd_create("millpond-emulated-memory", MFD_CLOEXEC);
  Require(ftruncate(file_, size_) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  for (const auto& [offset, chunk] : std::exchange(chunks_, {})) {
    Write(offset, std::span(chunk).first(std::min(kChunkBytes, size_ - offset)));
  }
  return file_;
}

}  // namespace millpond::emulator
