#include "bench/conv/network.h"

#include <utility>

namespace millpond::bench {
namespace {

using enum LayerKind;

// Each Add method appends a layer and returns its index. The default input is the last layer.
class NetworkBuilder {
 public:
  std::size_t last_index() const { return layers_.size() - 1; }

  std::size_t Add(LayerKind kind, int channels = 0, int filter = 1, int stride = 1) {
    return AddWithInputs({last_index()}, kind, channels, filter, stride);
  }
  std::size_t AddWithInputs(std::vector<std::size_t> inputs, LayerKind kind, int channels = 0,
                            int filter = 1, int stride = 1) {
    if (channels == 0) channels = layers_[inputs[0]].channels;
    layers_.push_back({kind, std::move(inputs), channels, filter, stride});
    return last_index();
  }
  std::size_t AddConvNorm(std::size_t input_index, int channels, int filter, int stride = 1) {
    AddWithInputs({input_index}, kConv, channels, filter, stride);
    return Add(kNorm);
  }

  Network Finish() { return std::move(layers_); }

 private:
  Network layers_ = {{kInput, {}, 3}};
};

Network BuildResNet50() {
  NetworkBuilder net;
  net.AddConvNorm(0, 64, 7, 2);
  net.Add(kPool);
  for (const auto& [width, blocks] : {std::pair(64, 3), {128, 4}, {256, 6}, {512, 3}}) {
    for (int block = 0; block < blocks; ++block) {
      const int stride = block == 0 && width > 64 ? 2 : 1;
      const std::size_t input = net.last_index();
      net.AddConvNorm(input, width, 1);
      net.AddConvNorm(net.last_index(), width, 3, stride);
      const std::size_t branch = net.AddConvNorm(net.last_index(), 4 * width, 1);
      net.AddWithInputs({branch, block == 0 ? net.AddConvNorm(input, 4 * width, 1, stride) : input},
                        kAdd);
    }
  }
  net.Add(kResize);
  net.Add(kDense, 1000);
  return net.Finish();
}

Network BuildVgg16() {
  NetworkBuilder net;
  for (const auto& [width, convolutions] :
       {std::pair(64, 2), {128, 2}, {256, 3}, {512, 3}, {512, 3}}) {
    for (int i = 0; i < convolutions; ++i) net.Add(kConv, width, 3);
    net.Add(kPool);
  }
  net.Add(kResize, 0, 7);
  for (const int width : {4096, 4096, 1000}) net.Add(kDense, width);
  return net.Finish();
}

// The common modern variant, with padding and batch normalization.
Network BuildUNet() {
  NetworkBuilder net;
  const auto add_double_conv = [&](int width) {
    return net.AddConvNorm(net.AddConvNorm(net.last_index(), width, 3), width, 3);
  };
  std::vector<std::size_t> skips;
  for (int width = 64; width < 1024; width *= 2) {
    skips.push_back(add_double_conv(width));
    net.Add(kPool);
  }
  add_double_conv(1024);
  for (int width = 512; width >= 64; width /= 2, skips.pop_back()) {
    net.Add(kUpsample);
    net.AddWithInputs({net.Add(kConv, width, 3), skips.back()}, kConcat, 2 * width);
    add_double_conv(width);
  }
  net.Add(kConv, 2, 1);
  return net.Finish();
}

}  // namespace

const std::array<NetworkInfo, 3> kNetworks = {
    {{"resnet50", BuildResNet50, 64}, {"vgg16", BuildVgg16, 32}, {"unet", BuildUNet, 16}}};

}  // namespace millpond::bench
