#include "bench/conv/bench.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <random>

#include "absl/strings/str_cat.h"
#include "bench/conv/job.h"

namespace millpond::bench {
namespace {

constexpr int kFixedStepCount = 4;
constexpr int kChangingStepCount = 10;
constexpr int kRequestCount = 24;
constexpr std::size_t kServerStreamCount = 4;
constexpr int kMaxBurstLength = 12;

int GetStepCount(const ConvWorkload& workload) {
  return workload.kind == ConvKind::kServer  ? kRequestCount
         : workload.kind == ConvKind::kFixed ? kFixedStepCount
                                             : kChangingStepCount;
}

// Has a fixed seed, so every allocator and batch size gets the same sequence. The largest input
// occurs at two thirds of the steps.
class InputSampler {
 public:
  explicit InputSampler(const ConvWorkload& workload) : workload_(workload) {}

  int SampleBelow(int bound) { return static_cast<int>(random_() % bound); }
  int SampleResolution(int step) {
    const int resolution_count =
        (workload_.max_resolution - workload_.min_resolution) / kResolutionStep + 1;
    if (workload_.kind == ConvKind::kFixed || IsLargestInputStep(step))
      return workload_.max_resolution;
    return workload_.min_resolution + kResolutionStep * SampleBelow(resolution_count);
  }
  int SampleBatch(int step) {
    return IsLargestInputStep(step) ? workload_.batch
                                    : std::max(workload_.batch * (1 + SampleBelow(8)) / 8, 1);
  }

 private:
  bool IsLargestInputStep(int step) const { return step == GetStepCount(workload_) * 2 / 3; }

  const ConvWorkload& workload_;
  std::mt19937 random_{1};
};

// Interleaves requests in bursts of layers, as a multithreaded server would enqueue them.
void ServeRequests(Model& model, InputSampler& sampler, const std::function<void()>& end_step) {
  std::array<std::optional<Pass>, kServerStreamCount> requests;
  for (int started_count = 0, finished_count = 0; finished_count < kRequestCount;) {
    const std::size_t stream = sampler.SampleBelow(kServerStreamCount);
    std::optional<Pass>& request = requests.at(stream);
    if (!request && started_count < kRequestCount) {
      const int batch = sampler.SampleBatch(started_count);
      request.emplace(model, batch, sampler.SampleResolution(started_count++), stream,
                      /*is_training=*/false);
    }
    for (int burst = 1 + sampler.SampleBelow(kMaxBurstLength); request && burst > 0; --burst) {
      if (request->RunNextLayer()) continue;
      request.reset();
      ++finished_count;
      end_step();
    }
  }
}

// Calls `on_midpoint` before the middle step ends, and `on_end` before the model is destroyed.
void RunWorkload(const ConvWorkload& workload, Runtime& runtime,
                 const std::function<void()>& on_midpoint, const std::function<void()>& on_end) {
  Model model(runtime, workload.network.build());
  InputSampler sampler(workload);
  int step_count = 0;
  const auto end_step = [&] {
    if (step_count++ == GetStepCount(workload) / 2) on_midpoint();
    runtime.EndStep();
  };
  // Every stream reads the weights, so synchronize after allocating them and before freeing them.
  runtime.Synchronize();
  try {
    if (workload.kind == ConvKind::kServer) ServeRequests(model, sampler, end_step);
    while (step_count < GetStepCount(workload)) {
      model.Train(workload.batch, sampler.SampleResolution(step_count));
      end_step();
    }
  } catch (const Error&) {
    runtime.Synchronize();
    on_end();
    throw;
  }
  runtime.Synchronize();
  on_end();
}

void CreateRuntime(std::optional<Runtime>& runtime, Testbed& testbed, const ConvWorkload& workload,
                   const Setup& setup, bool should_check) {
  runtime.emplace(testbed, setup, workload.kind == ConvKind::kServer ? kServerStreamCount : 1,
                  ConvOptions{.workspace_cap = workload.workspace_cap,
                              .autotune = workload.kind == ConvKind::kAutotune},
                  should_check);
}

}  // namespace

ConvRunResult RunConv(const ConvWorkload& workload, const Setup& setup) {
  const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
  ConvRunResult run;
  RunRecorder recorder(*testbed, run.run_result);
  std::optional<Runtime> runtime;
  recorder.RunAndRecordOutOfMemory([&] {
    CreateRuntime(runtime, *testbed, workload, setup, /*should_check=*/true);
    RunWorkload(
        workload, *runtime, [&] { recorder.RecordMidpoint(runtime->allocator()); },
        [&] {
          recorder.RecordEnd(&runtime->allocator());
          run.trace = runtime->TakeTrace();
          run.convolutions = runtime->GetConvStatistics();
        });
  });
  run.run_result.rows_done = run.trace.rows.size();
  runtime.reset();
  run.run_result.violations = testbed->TakeViolations();
  return run;
}

double TimeStepMilliseconds(const ConvWorkload& workload, const Setup& setup) {
  using Clock = std::chrono::steady_clock;
  const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
  std::optional<Runtime> runtime;
  CreateRuntime(runtime, *testbed, workload, setup, /*should_check=*/false);
  Clock::time_point midpoint;
  std::chrono::duration<double, std::milli> elapsed{};
  RunWorkload(
      workload, *runtime,
      [&] {
        runtime->Synchronize();
        midpoint = Clock::now();
      },
      [&] { elapsed = Clock::now() - midpoint; });
  const int step_count = GetStepCount(workload) - GetStepCount(workload) / 2 - 1;
  return elapsed.count() / step_count;
}

int FindLargestBatch(ConvWorkload workload, const Setup& setup, bool does_initial_batch_fit) {
  int max_passing_batch = does_initial_batch_fit ? workload.batch : 0;
  int min_failing_batch = does_initial_batch_fit ? kMaxBatchSize + 1 : workload.batch;
  while (min_failing_batch - max_passing_batch > 1) {
    workload.batch = std::min(max_passing_batch + (min_failing_batch - max_passing_batch) / 2,
                              std::max(4 * max_passing_batch, 1));
    setup.report_progress(absl::StrCat("trying batch size ", workload.batch));
    try {
      (RunConv(workload, setup).run_result.failure ? min_failing_batch : max_passing_batch) =
          workload.batch;
    } catch (const Error& error) {
      // cuDNN rejects tensors above its own size limits.
      if (error.code() != ErrorCode::kLibrary) throw;
      min_failing_batch = workload.batch;
    }
  }
  return max_passing_batch;
}

}  // namespace millpond::bench
