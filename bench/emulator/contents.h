#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

namespace millpond::emulator {

// Sparse storage for one physical allocation. Unwritten bytes read as zero and use no host memory.
class Contents {
 public:
  explicit Contents(std::size_t size) : size_(size) {}
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents();

  bool IsUnwritten(std::size_t offset, std::size_t end) const;
  void Read(std::size_t offset, std::span<std::byte> bytes) const;
  // Returns the bytes by which the storage has grown.
  std::size_t Write(std::size_t offset, std::span<const std::byte> bytes);
  void Clear(std::size_t offset, std::size_t end);
  // Zeroes all bytes, unless they are in a file shared with another process.
  void Discard() { chunks_.clear(); }

  // Moves the bytes into a file that another process can adopt. Returns its descriptor, which this
  // object owns.
  int ExportFile();
  void AdoptFile(int file) { file_ = file; }

 private:
  static constexpr std::size_t kChunkBytes = 4096;

  std::size_t size_;
  std::map<std::size_t, std::vector<std::byte>> chunks_;  // By offset.
  int file_ = -1;
};

}  // namespace millpond::emulator
