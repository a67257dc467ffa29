// Enumerates the execution plans for one pass and shape, through cuDNN's graph or legacy API.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "allocator/driver/cudnn_api.h"
#include "millpond/convolutions.h"

namespace millpond::internal {

enum class CudnnInterface { kGraph, kLegacy };

struct Problem {
  CudnnInterface interface = CudnnInterface::kGraph;
  ConvPass pass = ConvPass::kForward;
  ConvShape shape;
  std::size_t alignment = 0;  // The common alignment of the tensor addresses, in bytes.

  friend auto operator<=>(const Problem&, const Problem&) = default;
};

// The axes are batch (or output channels), channels, then the spatial axes. Strides are in
// elements.
struct TensorLayout {
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
};
// Returns the input, filter and output layouts. Throws kInvalidArgument if `shape` is invalid.
std::array<TensorLayout, 3> ComputeLayouts(const ConvShape& shape);
int ToCudnnDataType(DataType type);

// The methods of Plan and Planner are not thread-safe. After CudnnFailure they may be retried.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual void Run(cudnnContext* handle, const ConvTensors& tensors, void* workspace) = 0;

  std::size_t workspace_bytes = 0;
  int algorithm = 0;  // `algorithm` and `math_type` apply only to the legacy API.
  int math_type = 0;
};

class Planner {
 public:
  virtual ~Planner() = default;
  // Returns the next plan in cuDNN's heuristic order, fastest first, or null after the last.
  virtual std::unique_ptr<Plan> BuildNext(cudnnContext* handle) = 0;
};

std::unique_ptr<Planner> MakeGraphPlanner(cudnnContext* handle, const Problem& problem,
                                          bool deterministic);
std::unique_ptr<Planner> MakeLegacyPlanner(cudnnContext* handle, const Problem& problem,
                                           bool deterministic);

}  // namespace millpond::internal
