// Blocks whose every byte a test can verify, on the emulator and on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "bench/testbed/driver.h"
#include "millpond/pool.h"

namespace millpond::test {

class FilledBlock {
 public:
  FilledBlock(void* pointer, std::size_t bytes) : pointer_(pointer), contents_(bytes, 0) {
    // The period is odd, so that a copy from a wrong aligned offset differs.
    constexpr std::size_t kPeriodBytes = 4093;
    std::uint64_t state = address();
    for (std::size_t i = 0; i < std::min(bytes, kPeriodBytes); ++i) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      contents_[i] = static_cast<char>(state >> 56);
    }
    for (std::size_t filled = kPeriodBytes; filled < bytes; filled *= 2) {
      std::memcpy(&contents_[filled], contents_.data(), std::min(filled, bytes - filled));
    }
    MILLPOND_CUDA(MemcpyHtoDAsync, address(), contents_.data(), bytes, nullptr);
    MILLPOND_CUDA(StreamSynchronize, nullptr);
  }
  FilledBlock(Pool& pool, std::size_t bytes) : FilledBlock(pool.Allocate(bytes, nullptr), bytes) {}

  void* pointer() const { return pointer_; }
  CUdeviceptr address() const { return bench::AddressOf(pointer_); }

  bool IsIntact() const {
    std::string actual(contents_.size(), 0);
    MILLPOND_CUDA(MemcpyDtoHAsync, actual.data(), address(), actual.size(), nullptr);
    MILLPOND_CUDA(StreamSynchronize, nullptr);
    return actual == contents_;
  }

 private:
  void* pointer_;
  std::string contents_;
};

}  // namespace millpond::test
