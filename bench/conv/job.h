#pragma once

#include <vector>

#include "bench/conv/network.h"
#include "bench/conv/runtime.h"

namespace millpond::bench {

// A network's weights and, after the first training step, its optimizer state.
class Model {
 public:
  Model(Runtime& runtime, Network network);

  // Runs the forward pass, the backward pass and an SGD step with momentum, on stream 0.
  void Train(int batch, int resolution);

 private:
  friend class Pass;

  Runtime& runtime_;
  Network network_;
  std::vector<Runtime::Tensor> weights_;
  std::vector<Runtime::Tensor> momenta_;
};

// The forward and backward pass of one batch, in float32. Frees each tensor after its last use.
class Pass {
 public:
  Pass(Model& model, int batch, int resolution, std::size_t stream, bool is_training);

  // Returns false if no layer remains.
  bool RunNextLayer();
  // Returns the weights' gradients.
  std::vector<Runtime::Tensor> RunBackward();

 private:
  struct Node {
    int side = 0;
    std::size_t bytes = 0;
    std::size_t last_reader = 0;
    Runtime::Tensor value;
    std::vector<Runtime::Tensor> saved;  // For the backward pass.
    Runtime::Tensor gradient;
  };

  ConvShape GetConvShape(std::size_t index) const;
  int CountInputFeatures(std::size_t index) const;
  Runtime::Tensor AllocateTensor(std::size_t bytes) {
    return runtime_.AllocateTensor(bytes, stream_);
  }
  void RunLayerBackward(std::size_t index, const Runtime::Tensor& weight_gradient);

  Model& model_;
  Runtime& runtime_;
  int batch_;
  std::size_t stream_;
  bool is_training_;
  std::vector<Node> nodes_;
  std::size_t next_layer_ = 0;
};

}  // namespace millpond::bench
