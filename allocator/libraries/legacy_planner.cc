#include <limits>
#include <utility>

#include "allocator/libraries/planner.h"

namespace millpond::internal {
namespace {

// Enough for every algorithm, with and without tensor cores.
constexpr int kMaxAlgorithmCount = 32;

CudnnDescriptor CreateDescriptor(CudnnApi::Create create, CudnnApi::Destroy destroy) {
  void* descriptor = nullptr;
  CheckCudnn(create(&descriptor));
  return WrapDescriptor(descriptor, destroy);
}

std::vector<int> NarrowToInt(const std::vector<std::int64_t>& values) {
  for (const std::int64_t value : values) {
    if (value > std::numeric_limits<int>::max()) throw CudnnFailure{cudnn::STATUS_NOT_SUPPORTED};
  }
  return {values.begin(), values.end()};
}

// The descriptors of a Problem for the legacy API.
struct LegacyArguments {
  explicit LegacyArguments(const Problem& problem)
      : calls(Cudnn().legacy.at(static_cast<std::size_t>(problem.pass))),
        order(cudnn::kLegacyOrder.at(static_cast<std::size_t>(problem.pass))) {
    const CudnnApi& api = Cudnn();
    const ConvShape& shape = problem.shape;
    const int type = ToCudnnDataType(shape.type);
    const std::array<TensorLayout, 3> layouts = ComputeLayouts(shape);
    for (const std::size_t i : {0, 2}) {
      tensors.at(i) = CreateDescriptor(api.create_tensor, api.destroy_tensor);
      CheckCudnn(api.set_tensor(tensors.at(i).get(), type, shape.rank + 2,
                                NarrowToInt(layouts.at(i).extents).data(),
                                NarrowToInt(layouts.at(i).strides).data()));
    }
    tensors[1] = CreateDescriptor(api.create_filter, api.destroy_filter);
    const int format =
        shape.layout == Layout::kChannelsFirst ? cudnn::TENSOR_NCHW : cudnn::TENSOR_NHWC;
    CheckCudnn(api.set_filter(tensors[1].get(), type, format, shape.rank + 2,
                              NarrowToInt(layouts[1].extents).data()));
    convolution = CreateDescriptor(api.create_convolution, api.destroy_convolution);
    CheckCudnn(api.set_convolution(convolution.get(), shape.rank, shape.padding.data(),
                                   shape.stride.data(), shape.dilation.data(),
                                   cudnn::CROSS_CORRELATION, cudnn::DATA_FLOAT));
    CheckCudnn(api.set_groups(convolution.get(), shape.groups));
  }

  void* tensor(std::size_t index) const { return tensors.at(order.at(index)).get(); }
  void* SetMathType(int math_type) const {
    CheckCudnn(Cudnn().set_math_type(convolution.get(), math_type));
    return convolution.get();
  }

  CudnnApi::LegacyPass calls;
  std::array<std::size_t, 3> order;
  std::array<CudnnDescriptor, 3> tensors;
  CudnnDescriptor convolution;
};

class LegacyPlan final : public Plan {
 public:
  explicit LegacyPlan(LegacyArguments arguments) : arguments_(std::move(arguments)) {}

  void Run(cudnnContext* handle, const ConvTensors& tensors, void* workspace) override {
    const std::array pointers = {tensors.input, tensors.filter, tensors.output};
    const auto data = [&](std::size_t index) { return pointers.at(arguments_.order.at(index)); };
    const float one = 1;
    const float zero = 0;
    CheckCudnn(arguments_.calls.run(handle, &one, arguments_.tensor(0), data(0),
                                    arguments_.tensor(1), data(1),
                                    arguments_.SetMathType(math_type), algorithm, workspace,
                                    workspace_bytes, &zero, arguments_.tensor(2), data(2)));
  }

 private:
  LegacyArguments arguments_;
};

class LegacyPlanner final : public Planner {
 public:
  LegacyPlanner(cudnnContext* handle, const Problem& problem, bool deterministic)
      : arguments_(problem), candidates_(kMaxAlgorithmCount) {
    const int math =
        problem.shape.type == DataType::kFloat ? cudnn::DEFAULT_MATH : cudnn::TENSOR_OP_MATH;
    int count = 0;
    CheckCudnn(arguments_.calls.get_algorithms(handle, arguments_.tensor(0), arguments_.tensor(1),
                                               arguments_.SetMathType(math), arguments_.tensor(2),
                                               kMaxAlgorithmCount, &count, candidates_.data()));
    candidates_.resize(count);
    std::erase_if(candidates_, [&](const cudnn::AlgorithmPerformance& candidate) {
      return candidate.status != cudnn::STATUS_SUCCESS ||
             candidate.math_type == cudnn::TENSOR_OP_MATH_ALLOW_CONVERSION ||
             (deterministic && candidate.determinism != cudnn::DETERMINISTIC);
    });
  }

  std::unique_ptr<Plan> BuildNext(cudnnContext* handle) override {
    while (next_index_ < candidates_.size()) {
      auto plan = std::make_unique<LegacyPlan>(arguments_);
      plan->algorithm = candidates_[next_index_].algorithm;
      plan->math_type = candidates_[next_index_].math_type;
      const bool is_supported = CheckCudnnSupport(arguments_.calls.workspace_size(
          handle, arguments_.tensor(0), arguments_.tensor(1),
          arguments_.SetMathType(plan->math_type), arguments_.tensor(2), plan->algorithm,
          &plan->workspace_bytes));
      ++next_index_;
      if (is_supported) return plan;
    }
    return nullptr;
  }

 private:
  LegacyArguments arguments_;
  std::vector<cudnn::AlgorithmPerformance> candidates_;
  std::size_t next_index_ = 0;
};

}  // namespace

std::unique_ptr<Planner> MakeLegacyPlanner(cudnnContext* handle, const Problem& problem,
                                           bool deterministic) {
  return std::make_unique<LegacyPlanner>(handle, problem, deterministic);
}

}  // namespace millpond::internal
