#include "bench/conv/job.h"

#include <utility>

namespace millpond::bench {
namespace {

using enum LayerKind;
using Tensor = Runtime::Tensor;

int GetOutputSide(const Layer& layer, int side) {
  switch (layer.kind) {
    case kConv:
      return (side - 1) / layer.stride + 1;
    case kPool:
      return side / 2;
    case kUpsample:
      return side * 2;
    case kResize:
    case kDense:
      return layer.filter;
    default:
      return side;
  }
}

std::size_t CountWeights(const Network& network, const Layer& layer) {
  if (layer.kind == kNorm) return 2 * layer.channels;
  if (layer.kind != kConv && layer.kind != kDense) return 0;
  const Layer& input = network[layer.inputs[0]];
  const int side = layer.kind == kConv ? layer.filter : input.filter;
  return std::size_t{1} * layer.channels * input.channels * side * side;
}

}  // namespace

Model::Model(Runtime& runtime, Network network)
    : runtime_(runtime), network_(std::move(network)), momenta_(network_.size()) {
  for (const Layer& layer : network_) {
    const std::size_t count = CountWeights(network_, layer);
    weights_.push_back(count > 0 ? runtime_.AllocateTensor(count * sizeof(float), 0) : nullptr);
  }
}

void Model::Train(int batch, int resolution) {
  Pass pass(*this, batch, resolution, 0, /*is_training=*/true);
  while (pass.RunNextLayer()) {
  }
  const std::vector<Tensor> gradients = pass.RunBackward();
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr) continue;
    if (momenta_[i] == nullptr) momenta_[i] = runtime_.AllocateTensor(gradients[i]->bytes, 0);
    runtime_.Read(gradients[i], 0);
  }
}

Pass::Pass(Model& model, int batch, int resolution, std::size_t stream, bool is_training)
    : model_(model),
      runtime_(model.runtime_),
      batch_(batch),
      stream_(stream),
      is_training_(is_training),
      nodes_(model.network_.size()) {
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    const Layer& layer = model.network_[i];
    Node& node = nodes_[i];
    node.side = i == 0 ? resolution : GetOutputSide(layer, nodes_[layer.inputs[0]].side);
    node.bytes = sizeof(float) * batch * layer.channels * node.side * node.side;
    for (const std::size_t input : layer.inputs) nodes_[input].last_reader = i;
  }
}

ConvShape Pass::GetConvShape(std::size_t index) const {
  const Layer& layer = model_.network_[index];
  const int side = nodes_[layer.inputs[0]].side;
  return {.batch = batch_,
          .in_channels = model_.network_[layer.inputs[0]].channels,
          .out_channels = layer.channels,
          .input = {side, side},
          .filter = {layer.filter, layer.filter},
          .padding = {layer.filter / 2, layer.filter / 2},
          .stride = {layer.stride, layer.stride, 1}};
}

int Pass::CountInputFeatures(std::size_t index) const {
  return static_cast<int>(nodes_[model_.network_[index].inputs[0]].bytes / sizeof(float) / batch_);
}

bool Pass::RunNextLayer() {
  if (next_layer_ == nodes_.size()) return false;
  const std::size_t index = next_layer_++;
  const Layer& layer = model_.network_[index];
  const Tensor& weights = model_.weights_[index];
  Node& node = nodes_[index];
  node.value = AllocateTensor(node.bytes);
  for (const std::size_t input_index : layer.inputs) {
    Tensor& input = nodes_[input_index].value;
    if (layer.kind == kConv) {
      runtime_.Convolve(ConvPass::kForward, GetConvShape(index), input, weights, node.value,
                        stream_);
    } else if (layer.kind == kDense) {
      runtime_.Multiply(weights, input, node.value, layer.channels, CountInputFeatures(index),
                        batch_, stream_);
    } else {
      runtime_.Read(input, stream_);
    }
    if (is_training_ && (weights != nullptr || layer.kind == kPool)) node.saved.push_back(input);
    if (nodes_[input_index].last_reader == index) input.reset();
  }
  // Batch norm saves its means and variances, and max pooling saves its indices.
  if (is_training_ && layer.kind == kNorm) node.saved.push_back(AllocateTensor(weights->bytes));
  if (is_training_ && layer.kind == kPool) node.saved.push_back(AllocateTensor(2 * node.bytes));
  return true;
}

void Pass::RunLayerBackward(std::size_t index, const Tensor& weight_gradient) {
  const Layer& layer = model_.network_[index];
  const Tensor& weights = model_.weights_[index];
  const Tensor gradient = std::move(nodes_[index].gradient);
  const std::vector<Tensor> saved = std::move(nodes_[index].saved);
  if (layer.kind == kConv) {
    runtime_.Convolve(ConvPass::kBackwardFilter, GetConvShape(index), saved[0], weight_gradient,
                      gradient, stream_);
  } else if (layer.kind == kDense) {
    runtime_.Multiply(gradient, saved[0], weight_gradient, layer.channels, batch_,
                      CountInputFeatures(index), stream_);
  }
  for (const Tensor& tensor : saved) runtime_.Read(tensor, stream_);
  for (const std::size_t input_index : layer.inputs) {
    if (input_index == 0) continue;
    const Tensor partial_gradient =
        layer.kind == kAdd ? gradient : AllocateTensor(nodes_[input_index].bytes);
    if (layer.kind == kConv) {
      runtime_.Convolve(ConvPass::kBackwardData, GetConvShape(index), partial_gradient, weights,
                        gradient, stream_);
    } else if (layer.kind == kDense) {
      runtime_.Multiply(weights, gradient, partial_gradient, CountInputFeatures(index),
                        layer.channels, batch_, stream_);
    }
    runtime_.Read(gradient, stream_);
    // Further partial gradients accumulate into the first.
    if (nodes_[input_index].gradient == nullptr) nodes_[input_index].gradient = partial_gradient;
    runtime_.Read(partial_gradient, stream_);
  }
}

std::vector<Tensor> Pass::RunBackward() {
  std::vector<Tensor> gradients(nodes_.size());
  nodes_.back().gradient = AllocateTensor(nodes_.back().bytes);
  nodes_.back().value.reset();
  for (std::size_t index = nodes_.size() - 1; index > 0; --index) {
    if (const Tensor& weights = model_.weights_[index])
      gradients[index] = AllocateTensor(weights->bytes);
    RunLayerBackward(index, gradients[index]);
  }
  return gradients;
}

}  // namespace millpond::bench
