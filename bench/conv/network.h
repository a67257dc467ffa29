// Layer graphs of published networks, independent of batch size and resolution.
#pragma once

#include <array>
#include <string_view>
#include <vector>

namespace millpond::bench {

// Activations run in place and allocate nothing, so they have no LayerKind.
enum class LayerKind { kInput, kConv, kNorm, kPool, kResize, kUpsample, kAdd, kConcat, kDense };

struct Layer {
  LayerKind kind = LayerKind::kInput;
  std::vector<std::size_t> inputs;  // Indices of earlier layers.
  int channels = 0;
  int filter = 1;  // For kResize, the output's side length.
  int stride = 1;
};
using Network = std::vector<Layer>;

struct NetworkInfo {
  std::string_view name;
  Network (*build)();
  int default_batch;
};
extern const std::array<NetworkInfo, 3> kNetworks;

// Every network halves its input at most five times.
inline constexpr int kResolutionStep = 32;

}  // namespace millpond::bench
