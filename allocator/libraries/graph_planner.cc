#include <algorithm>
#include <deque>
#include <span>
#include <utility>

#include "allocator/base/causes.h"
#include "allocator/driver/context.h"
#include "allocator/libraries/planner.h"

namespace millpond::internal {
namespace {

using namespace cudnn;  // NOLINT(google-build-using-namespace)

constexpr std::array<std::int64_t, 3> kTensorIds = {'x', 'w', 'y'};
constexpr std::size_t kMaxNoteCount = 32;

// A cuDNN backend descriptor that keeps the descriptors it references alive.
class Descriptor {
 public:
  explicit Descriptor(int type) {
    void* created = nullptr;
    CheckCudnn(Cudnn().create_descriptor(type, &created));
    descriptor_ = WrapDescriptor(created, Cudnn().destroy_descriptor);
  }

  void* get() const { return descriptor_.get(); }

  template <typename T>
  Descriptor& Set(int name, int type, const T& value) {
    return SetArray(name, type, 1, &value);
  }
  Descriptor& Set(int name, std::span<const std::int64_t> values) {
    return SetArray(name, TYPE_INT64, values.size(), values.data());
  }
  Descriptor& Set(int name, const Descriptor& dependency) {
    AddDependency(dependency);
    return Set(name, TYPE_BACKEND_DESCRIPTOR, dependency.get());
  }
  Descriptor& SetArray(int name, int type, std::size_t count, const void* values) {
    CheckCudnn(Cudnn().set_attribute(get(), name, type, static_cast<std::int64_t>(count), values));
    return *this;
  }
  void AddDependency(const Descriptor& dependency) {
    dependencies_.insert(dependencies_.end(), dependency.dependencies_.begin(),
                         dependency.dependencies_.end());
    dependencies_.push_back(dependency.descriptor_);
  }

  // Reads up to `capacity` values, and returns the count that cuDNN reports.
  std::size_t Get(int name, int type, std::size_t capacity, void* values) const {
    std::int64_t count = 0;
    CheckCudnn(Cudnn().get_attribute(get(), name, type, static_cast<std::int64_t>(capacity), &count,
                                     values));
    return count;
  }

  bool TryFinalize() const { return CheckCudnnSupport(Cudnn().finalize(get())); }
  Descriptor Finalize() const {
    CheckCudnn(Cudnn().finalize(get()));
    return *this;
  }

 private:
  std::vector<CudnnDescriptor> dependencies_;
  CudnnDescriptor descriptor_;
};

Descriptor DescribeOperation(const Problem& problem) {
  const ConvShape& shape = problem.shape;
  const auto widen = [&](const ConvShape::Extents& values) {
    return std::vector<std::int64_t>(values.begin(), values.begin() + shape.rank);
  };
  const Operation& names = kOperations.at(static_cast<std::size_t>(problem.pass));
  Descriptor operation(names.descriptor);
  operation.Set(names.alpha, TYPE_FLOAT, 1.0F).Set(names.beta, TYPE_FLOAT, 0.0F);
  // cuDNN infers the group count from the filter's channel count.
  operation.Set(names.convolution,
                Descriptor(BACKEND_CONVOLUTION_DESCRIPTOR)
                    .Set(ATTR_CONVOLUTION_COMP_TYPE, TYPE_DATA_TYPE, DATA_FLOAT)
                    .Set(ATTR_CONVOLUTION_CONV_MODE, TYPE_CONVOLUTION_MODE, CROSS_CORRELATION)
                    .Set(ATTR_CONVOLUTION_SPATIAL_DIMS, TYPE_INT64, std::int64_t{shape.rank})
                    .Set(ATTR_CONVOLUTION_PRE_PADDINGS, widen(shape.padding))
                    .Set(ATTR_CONVOLUTION_POST_PADDINGS, widen(shape.padding))
                    .Set(ATTR_CONVOLUTION_DILATIONS, widen(shape.dilation))
                    .Set(ATTR_CONVOLUTION_FILTER_STRIDES, widen(shape.stride))
                    .Finalize());
  const std::array<TensorLayout, 3> layouts = ComputeLayouts(shape);
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    operation.Set(names.tensors.at(i),
                  Descriptor(BACKEND_TENSOR_DESCRIPTOR)
                      .Set(ATTR_TENSOR_DATA_TYPE, TYPE_DATA_TYPE, ToCudnnDataType(shape.type))
                      .Set(ATTR_TENSOR_DIMENSIONS, layouts.at(i).extents)
                      .Set(ATTR_TENSOR_STRIDES, layouts.at(i).strides)
                      .Set(ATTR_TENSOR_UNIQUE_ID, TYPE_INT64, kTensorIds.at(i))
                      .Set(ATTR_TENSOR_BYTE_ALIGNMENT, TYPE_INT64,
                           static_cast<std::int64_t>(problem.alignment))
                      .Finalize());
  }
  return operation.Finalize();
}

std::vector<Descriptor> QueryEngineConfigs(const Descriptor& graph, int mode) {
  Descriptor heuristic(BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.Set(ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(ATTR_ENGINEHEUR_MODE, TYPE_HEUR_MODE, mode);
  if (!heuristic.TryFinalize()) return {};
  std::vector<void*> slots(
      heuristic.Get(ATTR_ENGINEHEUR_RESULTS, TYPE_BACKEND_DESCRIPTOR, 0, nullptr));
  if (slots.empty()) return {};
  std::vector<Descriptor> configs;
  for (void*& slot : slots) {
    slot = configs.emplace_back(BACKEND_ENGINECFG_DESCRIPTOR).get();
    configs.back().AddDependency(graph);
  }
  const std::size_t filled =
      heuristic.Get(ATTR_ENGINEHEUR_RESULTS, TYPE_BACKEND_DESCRIPTOR, slots.size(), slots.data());
  while (configs.size() > filled) configs.pop_back();
  return configs;
}

// Returns whether the next engine may still build, for example after a runtime compilation error.
bool IsEngineSpecificFailure(CudnnFailure failure) {
  const LibraryStatus::Cause cause = CudnnStatus(failure.status).cause;
  if (cause == LibraryStatus::kPossibleOutOfMemory)
    return Context::ReadMemory().free >= kLibrarySufficientFreeBytes;
  return cause != LibraryStatus::kOutOfMemory && cause != LibraryStatus::kVersion;
}

class GraphPlan final : public Plan {
 public:
  explicit GraphPlan(Descriptor plan) : plan_(std::move(plan)) {
    std::int64_t bytes = 0;
    plan_.Get(ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, TYPE_INT64, 1, &bytes);
    workspace_bytes = bytes;
  }

  void Run(cudnnContext* handle, const ConvTensors& tensors, void* workspace) override {
    const std::array pointers = {tensors.input, tensors.filter, tensors.output};
    const Descriptor pack = Descriptor(BACKEND_VARIANT_PACK_DESCRIPTOR)
                                .SetArray(ATTR_VARIANT_PACK_DATA_POINTERS, TYPE_VOID_PTR,
                                          pointers.size(), pointers.data())
                                .Set(ATTR_VARIANT_PACK_UNIQUE_IDS, kTensorIds)
                                .Set(ATTR_VARIANT_PACK_WORKSPACE, TYPE_VOID_PTR, workspace)
                                .Finalize();
    CheckCudnn(Cudnn().execute(handle, plan_.get(), pack.get()));
  }

 private:
  Descriptor plan_;
};

class GraphPlanner final : public Planner {
 public:
  GraphPlanner(cudnnContext* handle, const Problem& problem, bool deterministic)
      : deterministic_(deterministic),
        graph_(Descriptor(BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                   .Set(ATTR_OPERATIONGRAPH_OPS, DescribeOperation(problem))
                   .Set(ATTR_OPERATIONGRAPH_HANDLE, TYPE_HANDLE, handle)
                   .Finalize()) {}

  std::unique_ptr<Plan> BuildNext(cudnnContext* handle) override {
    while (!configs_.empty() || !modes_.empty()) {
      if (configs_.empty()) {
        std::ranges::move(QueryEngineConfigs(graph_, modes_.front()), std::back_inserter(configs_));
        modes_.pop_front();
        continue;
      }
      std::unique_ptr<Plan> plan;
      try {
        plan = Build(handle, configs_.front());
      } catch (const CudnnFailure& failure) {
        if (!IsEngineSpecificFailure(failure)) throw;
      }
      configs_.pop_front();
      if (plan != nullptr) return plan;
    }
    return nullptr;
  }

 private:
  bool IsAcceptable(const Descriptor& config) const {
    const Descriptor engine(BACKEND_ENGINE_DESCRIPTOR);
    void* slot = engine.get();
    config.Get(ATTR_ENGINECFG_ENGINE, TYPE_BACKEND_DESCRIPTOR, 1, static_cast<void*>(&slot));
    std::vector<int> notes(kMaxNoteCount);
    notes.resize(
        engine.Get(ATTR_ENGINE_NUMERICAL_NOTE, TYPE_NUMERICAL_NOTE, notes.size(), notes.data()));
    return std::ranges::none_of(notes, [this](int note) {
      return note == NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
             (deterministic_ && note == NUMERICAL_NOTE_NONDETERMINISTIC);
    });
  }

  std::unique_ptr<Plan> Build(cudnnContext* handle, const Descriptor& config) const {
    if (!IsAcceptable(config)) return nullptr;
    Descriptor plan(BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.Set(ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)
        .Set(ATTR_EXECUTION_PLAN_HANDLE, TYPE_HANDLE, handle);
    return plan.TryFinalize() ? std::make_unique<GraphPlan>(plan) : nullptr;
  }

  bool deterministic_;
  Descriptor graph_;
  std::deque<int> modes_ = {HEUR_MODE_A, HEUR_MODE_FALLBACK};
  std::deque<Descriptor> configs_;
};

}  // namespace

std::unique_ptr<Planner> MakeGraphPlanner(cudnnContext* handle, const Problem& problem,
                                          bool deterministic) {
  return std::make_unique<GraphPlanner>(handle, problem, deterministic);
}

}  // namespace millpond::internal
