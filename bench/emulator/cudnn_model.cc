#include "bench/emulator/cudnn_model.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <span>

namespace millpond::emulator {
namespace {

constexpr double kFlopsPerMicrosecond = 2e7;

// The legacy API's algorithm enumerators, indexed by pass.
constexpr std::array kDirect = {0, 0, 0};
constexpr std::array kPrecomputed = {1, 1, 1};
constexpr std::array kIm2col = {2, 3, 3};
constexpr std::array kFft = {4, 2, 2};
constexpr std::array kWinograd = {7, 5, 5};

bool AreAllEqual(std::span<const std::int64_t> values, std::int64_t expected) {
  return std::ranges::all_of(values, [&](std::int64_t value) { return value == expected; });
}

}  // namespace

std::size_t Tensor::CountElements() const {
  return std::reduce(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies());
}

bool Convolution::IsConsistent() const {
  const auto& x = tensors[0].extents;
  const auto& w = tensors[1].extents;
  const auto& y = tensors[2].extents;
  if (x.size() != window.stride.size() + 2 || w.size() != x.size() || y.size() != x.size() ||
      x[0] != y[0] || w[0] != y[1] || x[1] % w[1] != 0) {
    return false;
  }
  for (std::size_t i = 0; i < window.stride.size(); ++i) {
    const std::int64_t filter_extent = (w[i + 2] - 1) * window.dilation[i] + 1;
    if (y[i + 2] != (x[i + 2] + 2 * window.padding[i] - filter_extent) / window.stride[i] + 1)
      return false;
  }
  return true;
}

// Workspace sizes follow from each algorithm's intermediate data. Durations are estimates.
std::vector<Algorithm> Convolution::ListAlgorithms() const {
  if (const auto& configured = MillpondEmulator()->GetLibraryModel().algorithms;
      !configured.empty())
    return configured;
  const auto& [x, w, y] = tensors;
  const std::size_t element_bytes = x.bytes() / x.CountElements();
  const std::size_t batch = x.extents[0];
  const std::size_t input_channels = x.extents[1];
  const std::size_t output_channels = y.extents[1];
  const std::size_t output_positions = y.CountElements() / output_channels;
  const std::size_t patch_elements = w.CountElements() / output_channels;
  const double direct_microseconds =
      2.0 * static_cast<double>(y.CountElements() * patch_elements) / kFlopsPerMicrosecond;
  const std::span filter = std::span(w.extents).subspan(2);
  const bool is_dense_2d = filter.size() == 2 && AreAllEqual(window.stride, 1) &&
                           AreAllEqual(window.dilation, 1) && x.extents[1] == w.extents[1];

  std::vector<Algorithm> algorithms;
  if (is_dense_2d && AreAllEqual(filter, 3) && input_channels >= 16) {
    const std::size_t tiles = batch * ((y.extents[2] + 3) / 4) * ((y.extents[3] + 3) / 4);
    algorithms.push_back(
        {kWinograd.at(pass),
         36 * (tiles * (input_channels + output_channels) + input_channels * output_channels) *
             element_bytes,
         direct_microseconds * 0.5});
  }
  algorithms.push_back({kPrecomputed.at(pass),
                        output_positions / batch * 6 + (pass == 0 ? 0 : w.bytes()),
                        direct_microseconds});
  if (is_dense_2d && !AreAllEqual(filter, 1) && x.extents[2] <= 256 && x.extents[3] <= 256) {
    const std::size_t points =
        std::bit_ceil<std::size_t>(x.extents[2] + 2 * window.padding[0]) *
        (std::bit_ceil<std::size_t>(x.extents[3] + 2 * window.padding[1]) / 2 + 1);
    const std::size_t products = points * batch * input_channels * output_channels;
    algorithms.push_back(
        {kFft.at(pass),
         points * (batch * (input_channels + output_channels) + input_channels * output_channels) *
             8,
         8.0 * static_cast<double>(products) / kFlopsPerMicrosecond});
  }
  algorithms.push_back({kIm2col.at(pass), output_positions * patch_elements * element_bytes,
                        direct_microseconds * 1.1});
  // The backward passes accumulate with atomics, so they are nondeterministic.
  algorithms.push_back(
      {kDirect.at(pass), 0, direct_microseconds * 1.6, /*is_deterministic=*/pass == 0});
  return algorithms;
}

int LaunchKernels(const CudnnHandle& handle, std::initializer_list<Kernel> kernels) {
  EnsureCurrentContext();
  for (const Kernel& kernel : kernels) {
    if (MillpondEmulator()->Launch(handle.stream, kernel) != CUDA_SUCCESS)
      return cudnn::STATUS_EXECUTION_FAILED;
  }
  return cudnn::STATUS_SUCCESS;
}

int Convolution::RunConvolution(const CudnnHandle& handle, const Algorithm& algorithm,
                                const std::array<const void*, 3>& data,
                                const void* workspace) const {
  if (workspace == nullptr && algorithm.workspace_bytes > 0) return cudnn::STATUS_BAD_PARAM;
  EnsureCurrentContext();
  if (cuFuncLoad(GetConvolutionFunction()) != CUDA_SUCCESS) return cudnn::STATUS_INTERNAL_ERROR;
  const auto make_operand_access = [&](std::size_t position) {
    const std::size_t i = cudnn::kLegacyOrder.at(pass).at(position);
    return tensors.at(i).MakeAccess(data.at(i), /*writes=*/position == 2);
  };
  const Kernel workspace_write{.address = reinterpret_cast<std::uintptr_t>(workspace),
                               .bytes = algorithm.workspace_bytes,
                               .writes = true,
                               .microseconds = algorithm.microseconds};
  return LaunchKernels(handle, {make_operand_access(0), make_operand_access(1), workspace_write,
                                make_operand_access(2)});
}

}  // namespace millpond::emulator
