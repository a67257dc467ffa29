// The handle and convolution model shared by the emulated cuDNN's legacy and graph APIs.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "allocator/driver/cudnn_abi.h"
#include "bench/emulator/library_memory.h"

namespace millpond::emulator {

struct CudnnHandle {
  LibraryMemory memory;
  CUstream stream = nullptr;
};

struct Tensor {
  int type = cudnn::DATA_FLOAT;
  std::vector<std::int64_t> extents;

  std::size_t CountElements() const;
  std::size_t bytes() const {
    constexpr int kDouble = 1;
    return CountElements() * (type == kDouble ? 8 : type == cudnn::DATA_FLOAT ? 4 : 2);
  }
  Kernel MakeAccess(const void* data, bool writes) const {
    return {reinterpret_cast<std::uintptr_t>(data), bytes(), writes};
  }
};

struct ConvolutionWindow {
  std::vector<std::int64_t> padding;
  std::vector<std::int64_t> stride;
  std::vector<std::int64_t> dilation;
};

struct Convolution {
  std::size_t pass = 0;           // A ConvPass value.
  std::array<Tensor, 3> tensors;  // Input, filter and output.
  ConvolutionWindow window;

  bool IsConsistent() const;
  // Returns the algorithms in heuristic order, which can differ from the order by duration.
  std::vector<Algorithm> ListAlgorithms() const;
  int RunConvolution(const CudnnHandle& handle, const Algorithm& algorithm,
                     const std::array<const void*, 3>& data, const void* workspace) const;
};

int LaunchKernels(const CudnnHandle& handle, std::initializer_list<Kernel> kernels);

}  // namespace millpond::emulator
