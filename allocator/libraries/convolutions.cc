// Selects, autotunes and runs convolution plans.
#include "millpond/convolutions.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "allocator/libraries/plan_cache.h"

namespace millpond {
namespace internal {
namespace {

constexpr std::size_t kMaxAlignment = 16;
constexpr std::size_t kMaxTimedPlanCount = 12;
constexpr int kTimedRunCount = 2;

struct Choice {
  std::shared_ptr<Plan> plan;
  Workspace workspace;
};

Problem MakeProblem(CudnnInterface interface, ConvPass pass, const ConvShape& shape,
                    const ConvTensors& tensors) {
  std::uintptr_t bits = kMaxAlignment;
  for (const void* pointer : {tensors.input, tensors.filter, tensors.output}) {
    if (pointer == nullptr)
      throw Error(ErrorCode::kInvalidArgument,
                  "ConvTensors has a null pointer: a convolution requires all three tensors.");
    bits |= reinterpret_cast<std::uintptr_t>(pointer);
  }
  return {interface, pass, shape, std::size_t{1} << std::countr_zero(bits)};
}

// The state of one call to Convolutions::Run or Choose, including its cuDNN lease.
class Convolution {
 public:
  Convolution(PlanCache& cache, const Problem& problem, const ConvTensors& tensors, Stream stream)
      : cache_(cache),
        handles_(cache.handles()),
        options_(cache.options()),
        problem_(problem),
        tensors_(tensors),
        stream_(stream),
        lease_(handles_.AcquireCudnn(stream)),
        handle_(HandlePool::GetHandle(lease_)),
        plans_(cache.GetOrInsert(problem, handle_.in_capture
                                              ? handles_.impl().cache().GetCapture(stream.handle())
                                              : Capture())) {}

  Choice Choose();

  void Run(const Choice& choice) {
    CallCudnn("A cuDNN convolution", [&] {
      const MutexLock lock(plans_->mutex);
      choice.plan->Run(lease_, tensors_, choice.workspace.data());
    });
  }

 private:
  const Context& context() { return handles_.impl().device().context(); }
  bool IsAboveCap(const Plan& plan) const {
    return plan.workspace_bytes > options_.workspace_cap.value_or(kLargestRequest);
  }

  template <typename Body>
  void CallCudnn(const char* name, const Body& body) {
    handles_.guard().Run({name, ExplainCudnnStatus}, handle_.in_capture, [&] {
      const DriverScope scope(context());
      try {
        body();
        return 0;
      } catch (const CudnnFailure& failure) {
        return failure.status;
      }
    });
  }

  // Builds the plan on first use. Returns null if `rank` is past the last plan.
  std::shared_ptr<Plan> GetPlan(std::size_t rank);
  void BuildNextPlan() ABSL_EXCLUSIVE_LOCKS_REQUIRED(plans_->mutex);
  void Autotune();
  float MeasureMilliseconds(const Choice& choice, CUevent start, CUevent end);

  PlanCache& cache_;
  HandlePool& handles_;
  const ConvOptions& options_;
  Problem problem_;
  ConvTensors tensors_;
  Stream stream_;
  Lease<cudnnContext> lease_;
  Handle& handle_;
  std::shared_ptr<PlanList> plans_;
};

void Convolution::BuildNextPlan() {
  if (std::ranges::count(plans_->builder_handles, &handle_) == 0) {
    plans_->builder_handles.push_back(&handle_);
    ++handle_.plan_list_count;
  }
  if (plans_->planner == nullptr) {
    const auto make_planner =
        problem_.interface == CudnnInterface::kGraph ? MakeGraphPlanner : MakeLegacyPlanner;
    plans_->planner = make_planner(lease_, problem_, options_.deterministic);
  }
  if (std::unique_ptr<Plan> plan = plans_->planner->BuildNext(lease_)) {
    plans_->ranked.push_back(std::move(plan));
    ++cache_.counters().plans_built;
  }
}

std::shared_ptr<Plan> Convolution::GetPlan(std::size_t rank) {
  std::shared_ptr<Plan> plan;
  CallCudnn("Planning a cuDNN convolution", [&] {
    const MutexLock lock(plans_->mutex);
    if (rank == plans_->ranked.size()) BuildNextPlan();
    if (rank < plans_->ranked.size()) plan = plans_->ranked[rank];
  });
  return plan;
}

Choice Convolution::Choose() {
  PlanCache::Counters& counters = cache_.counters();
  ++counters.calls;
  if (options_.autotune && !options_.deterministic && !handle_.in_capture &&
      !plans_->is_tuned.exchange(true)) {
    absl::Cleanup reset_on_error = [this] { plans_->is_tuned = false; };
    Autotune();
    std::move(reset_on_error).Cancel();
  }

  WorkspaceAllocator& workspaces = handles_.workspaces();
  std::shared_ptr<Plan> fastest;
  std::shared_ptr<Plan> smallest_unavailable;
  bool is_capped = false;
  const auto make_choice = [&](const std::shared_ptr<Plan>& plan, Workspace workspace) {
    if (plan != fastest) ++counters.fallbacks;
    if (is_capped) ++counters.capped;
    return Choice{plan, std::move(workspace)};
  };
  for (std::size_t rank = 0; const std::shared_ptr<Plan> plan = GetPlan(rank); ++rank) {
    if (IsAboveCap(*plan)) {
      is_capped = is_capped || fastest == nullptr;
      continue;
    }
    if (fastest == nullptr) fastest = plan;
    if (options_.deterministic)
      return make_choice(plan, workspaces.AllocateWorkspace(plan->workspace_bytes, stream_));
    if (smallest_unavailable != nullptr &&
        plan->workspace_bytes >= smallest_unavailable->workspace_bytes)
      continue;
    if (auto workspace = workspaces.TryAllocateWorkspace(plan->workspace_bytes, stream_))
      return make_choice(plan, *std::move(workspace));
    smallest_unavailable = plan;
  }
  if (smallest_unavailable != nullptr) {
    return make_choice(smallest_unavailable, workspaces.AllocateWorkspace(
                                                 smallest_unavailable->workspace_bytes, stream_));
  }
  throw Error(ErrorCode::kLibrary,
              absl::StrCat("cuDNN has no ", options_.deterministic ? "deterministic " : "",
                           "plan for this convolution",
                           is_capped ? " within the workspace cap. Increase workspace_cap." : "."));
}

float Convolution::MeasureMilliseconds(const Choice& choice, CUevent start, CUevent end) {
  const auto record = [&](CUevent event) {
    const ContextScope scope(context());
    Check(Cuda().EventRecord(event, stream_.handle()), "cuEventRecord");
  };
  Run(choice);  // The first run loads its kernels.
  record(start);
  for (int i = 0; i < kTimedRunCount; ++i) Run(choice);
  record(end);
  const DriverScope scope(context());
  float elapsed_ms = 0;
  Check(Cuda().EventSynchronize(end), "cuEventSynchronize");
  Check(Cuda().EventElapsedTime(&elapsed_ms, start, end), "cuEventElapsedTime");
  return elapsed_ms;
}

// Sorts the plans by measured time. Those whose workspace is unavailable go last, in their order.
void Convolution::Autotune() {
  std::array<CUevent, 2> events{};
  const absl::Cleanup destroy = [&] {
    for (CUevent event : events) {
      if (event != nullptr) Cuda().EventDestroy(event);
    }
  };
  for (CUevent& event : events) {
    const DriverScope scope(context());
    Check(Cuda().EventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
  }

  std::map<const Plan*, float> times;
  for (std::size_t rank = 0; times.size() < kMaxTimedPlanCount; ++rank) {
    const std::shared_ptr<Plan> plan = GetPlan(rank);
    if (plan == nullptr) break;
    if (IsAboveCap(*plan)) continue;
    if (auto scratch = handles_.workspaces().TryAllocateWorkspace(plan->workspace_bytes, stream_)) {
      times[plan.get()] = MeasureMilliseconds({plan, *std::move(scratch)}, events[0], events[1]);
    }
  }
  {
    const MutexLock lock(plans_->mutex);
    std::ranges::stable_sort(plans_->ranked, {}, [&](const std::shared_ptr<Plan>& plan) {
      const auto timed = times.find(plan.get());
      return timed != times.end() ? timed->second : std::numeric_limits<float>::max();
    });
  }
  ++cache_.counters().shapes_tuned;
}

}  // namespace
}  // namespace internal

Convolutions::Convolutions(Libraries& libraries, const ConvOptions& options)
    : cache_(std::make_unique<internal::PlanCache>(*libraries.handles_, options)) {}

Convolutions::~Convolutions() = default;

void Convolutions::Run(ConvPass pass, const ConvShape& shape, const ConvTensors& tensors,
                       Stream stream) {
  internal::Convolution call(
      *cache_, internal::MakeProblem(internal::CudnnInterface::kGraph, pass, shape, tensors),
      tensors, stream);
  call.Run(call.Choose());
}

LegacyChoice Convolutions::Choose(ConvPass pass, const ConvShape& shape, const ConvTensors& tensors,
                                  Stream stream) {
  internal::Convolution call(
      *cache_, internal::MakeProblem(internal::CudnnInterface::kLegacy, pass, shape, tensors),
      tensors, stream);
  internal::Choice choice = call.Choose();
  return {choice.plan->algorithm, choice.plan->math_type, std::move(choice.workspace)};
}

ConvStatistics Convolutions::statistics() const { return cache_->ReadStatistics(); }

}  // namespace millpond
