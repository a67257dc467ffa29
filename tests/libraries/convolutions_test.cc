#include <numeric>

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceConvolutionsTest = AnyDevice;

using emulator::Algorithm;
using enum ConvPass;

constexpr ConvShape kShape{.batch = 2,
                           .in_channels = 16,
                           .out_channels = 32,
                           .input = {12, 12},
                           .filter = {3, 3},
                           .padding = {1, 1}};

struct Operands {
  Operands(Pool& pool, const ConvShape& shape, Stream stream)
      : input(pool, shape.input_bytes(), stream),
        filter(pool, shape.filter_bytes(), stream),
        output(pool, shape.output_bytes(), stream) {}
  ConvTensors tensors() const { return {input.data(), filter.data(), output.data()}; }

  Buffer input;
  Buffer filter;
  Buffer output;
};

TEST(ConvShapeTest, ComputesSizesAndRejectsInvalidShapes) {
  const ConvShape shape{.batch = 3,
                        .in_channels = 4,
                        .out_channels = 6,
                        .input = {9, 20, 7},
                        .filter = {3, 5, 1},
                        .padding = {1, 0, 0},
                        .stride = {2, 3, 1},
                        .dilation = {1, 2, 1},
                        .groups = 2,
                        .rank = 3,
                        .type = DataType::kHalf,
                        .layout = Layout::kChannelsLast};
  EXPECT_THAT(shape.output(), ElementsAre(5, 4, 7));
  EXPECT_EQ(shape.filter_bytes(), 2 * 6 * 2 * 15);
  EXPECT_EQ(shape.output_bytes(), 2 * 3 * 6 * 140);
  for (const auto& [shape_case, expected_message] :
       {std::pair(ConvShape{}, "above 0"),
        {{.input = {2, 2}, .filter = {3, 3}}, "larger than the padded"},
        {{.in_channels = 3, .input = {2, 2}, .filter = {1, 1}, .groups = 2}, "divide"},
        {{.rank = 4}, "2 or 3"},
        {{.batch = 1 << 30, .in_channels = 1 << 30, .input = {1 << 30, 4}, .filter = {1, 1}},
         "exceeds the maximum allocation size"}}) {
    const ConvShape& invalid_shape = shape_case;
    EXPECT_THAT([&] { invalid_shape.input_bytes(); },
                ThrowsError(ErrorCode::kInvalidArgument, expected_message));
  }
}

TEST_F(AnyDeviceConvolutionsTest, EveryPassRunsForEachShapeAndOption) {
  Libraries libraries(pool());
  CUstream stream = CreateAttachedStream();
  std::vector<ConvShape> shapes(5, kShape);
  shapes[1].stride = {2, 2};
  shapes[2].groups = 4;
  shapes[3].type = DataType::kHalf;
  shapes[3].layout = Layout::kChannelsLast;
  shapes[4] = {.batch = 2,
               .in_channels = 8,
               .out_channels = 8,
               .input = {6, 6, 6},
               .filter = {3, 3, 3},
               .rank = 3};
  for (const ConvOptions& options : {ConvOptions{}, {.autotune = true}, {.deterministic = true}}) {
    Convolutions convolutions(libraries, options);
    for (const ConvShape& shape : shapes) {
      const Operands operands(pool(), shape, stream);
      for (const ConvPass pass : {kForward, kBackwardData, kBackwardFilter}) {
        convolutions.Run(pass, shape, operands.tensors(), stream);
        EXPECT_GE(convolutions.Choose(pass, shape, operands.tensors(), stream).algorithm, 0);
      }
    }
    EXPECT_EQ(convolutions.statistics().shapes_tuned, options.autotune ? 30 : 0);
    EXPECT_EQ(convolutions.statistics().fallbacks, 0);
    testbed().Synchronize();
  }
  EXPECT_EQ(statistics().live_bytes, 0);
}

// With all-ones operands, each output element equals its number of products.
TEST_F(AnyDeviceConvolutionsTest, ResultsAreCorrectOnRealGpu) {
  if (Testbed::GetDeviceName() == "Millpond emulator")
    GTEST_SKIP() << "The emulator computes nothing.";
  Libraries libraries(pool());
  Convolutions convolutions(libraries);
  const Operands operands(pool(), kShape, Stream::Legacy());
  for (const auto& [pass, result] : {std::pair(kForward, &operands.output),
                                     {kBackwardData, &operands.input},
                                     {kBackwardFilter, &operands.filter}}) {
    for (const Buffer* buffer : {&operands.input, &operands.filter, &operands.output}) {
      const std::vector<float> ones(buffer->size() / sizeof(float), 1);
      MILLPOND_CUDA(MemcpyHtoDAsync, AddressOf(buffer->data()), ones.data(), buffer->size(),
                    nullptr);
      testbed().Synchronize();
    }
    convolutions.Run(pass, kShape, operands.tensors(), Stream::Legacy());
    std::vector<float> values(result->size() / sizeof(float));
    MILLPOND_CUDA(MemcpyDtoHAsync, values.data(), AddressOf(result->data()), result->size(),
                  nullptr);
    testbed().Synchronize();
    const double products = 2.0 * 16 * 32 * 34 * 34;
    EXPECT_NEAR(std::reduce(values.begin(), values.end(), 0.0), products, products / 100);
  }
}

TEST_F(AnyDeviceConvolutionsTest, CapturedConvolutionKeepsPlanAndWorkspace) {
  Libraries libraries(pool());
  Convolutions convolutions(libraries, {.cached_shapes = 1});
  CUstream stream = CreateUnattachedStream();
  const Operands operands(pool(), kShape, stream);
  convolutions.Run(kForward, kShape, operands.tensors(), stream);
  Capture capture(stream);
  convolutions.Run(kForward, kShape, operands.tensors(), stream);
  capture.End();
  convolutions.Run(kBackwardData, kShape, operands.tensors(), stream);
  const std::uint64_t built_plan_count = convolutions.statistics().plans_built;
  convolutions.Run(kForward, kShape, operands.tensors(), stream);
  EXPECT_EQ(convolutions.statistics().plans_built, built_plan_count);
  pool().EmptyCache();
  capture.Launch();
  testbed().Synchronize();
}

class WorkspaceSelectionTest : public Emulated {
 protected:
  void TearDown() override {
    DestroyLibraries();
    Emulated::TearDown();
  }
  void DestroyLibraries() {
    operands_.reset();
    convolutions_.reset();
    libraries_.reset();
  }
  void StartWithModel(std::size_t capacity, emulator::LibraryModel model,
                      const ConvOptions& options = {}) {
    DestroyLibraries();
    Start({.capacity = capacity, .libraries = std::move(model)});
    libraries_.emplace(pool());
    convolutions_.emplace(*libraries_, options);
    operands_.emplace(pool(), kShape, Stream::Legacy());
  }

  // Returns the workspace size of the graph API, and checks that the legacy API selects the same.
  std::size_t Convolve(ConvPass pass = kForward, const ConvShape& shape = kShape) {
    convolutions_->Run(pass, shape, operands_->tensors(), Stream::Legacy());
    const std::size_t allocated_bytes = statistics().live_bytes;
    pool().ResetPeaks();
    convolutions_->Run(pass, shape, operands_->tensors(), Stream::Legacy());
    const std::size_t workspace_bytes = statistics().peak_live_bytes - allocated_bytes;
    EXPECT_EQ(
        convolutions_->Choose(pass, shape, operands_->tensors(), Stream::Legacy()).workspace.size(),
        workspace_bytes);
    return workspace_bytes;
  }

  const std::vector<Algorithm> largest_first_ = {{0, 36 * kGiB, 10}, {1, kGiB, 20}, {2, 0, 30}};
  std::optional<Libraries> libraries_;
  std::optional<Convolutions> convolutions_;
  std::optional<Operands> operands_;
};

TEST_F(WorkspaceSelectionTest, SelectsFastestPlanWhoseWorkspaceFits) {
  StartWithModel(40 * kGiB, {.algorithms = largest_first_});
  const Registration unexpected_callback = pool().OnPressure([](std::size_t) { ADD_FAILURE(); });
  EXPECT_EQ(Convolve(), 36 * kGiB);
  EXPECT_EQ(convolutions_->statistics().fallbacks, 0);
  const Block second_layer = AllocateBlock(6 * kGiB, nullptr);
  EXPECT_EQ(Convolve(kBackwardData), kGiB);
  const Block filler = AllocateBlock(33 * kGiB, nullptr);
  EXPECT_EQ(Convolve(kBackwardFilter), 0);
  EXPECT_EQ(convolutions_->statistics().fallbacks, 6);
  FreeBlock(second_layer, nullptr);
  FreeBlock(filler, nullptr);
  EXPECT_EQ(Convolve(kBackwardFilter), 36 * kGiB);
}

TEST_F(WorkspaceSelectionTest, WorkspaceCapIsEnforcedAndCounted) {
  StartWithModel(40 * kGiB, {.algorithms = largest_first_},
                 {.workspace_cap = 2 * kGiB, .autotune = true});
  EXPECT_EQ(Convolve(), kGiB);
  EXPECT_EQ(libraries_->statistics().peak_workspace_bytes, kGiB);
  EXPECT_EQ(convolutions_->statistics().capped, 0);
  StartWithModel(40 * kGiB, {.algorithms = largest_first_}, {.workspace_cap = 0});
  EXPECT_EQ(Convolve(), 0);
  EXPECT_EQ(convolutions_->statistics().capped, 3);
  StartWithModel(40 * kGiB, {.algorithms = {{0, kGiB}}}, {.workspace_cap = kMiB});
  EXPECT_THAT([&] { Convolve(); }, ThrowsError(ErrorCode::kLibrary, "within the workspace cap"));
}

TEST_F(WorkspaceSelectionTest, SmallestWorkspaceRunsAllReclaimStages) {
  StartWithModel(8 * kGiB, {.algorithms = {{0, 4 * kGiB}, {1, 2 * kGiB}, {2, 3 * kGiB}}});
  AllocateBlock(5 * kGiB, nullptr);
  const Block evictable_block = AllocateBlock(2 * kGiB, nullptr);
  EXPECT_THAT([&] { Convolve(); }, ThrowsError(ErrorCode::kOutOfMemory, "requested 2.00 GiB"));
  const Registration freeing_callback =
      pool().OnPressure([&](std::size_t) { FreeBlock(evictable_block, nullptr); });
  EXPECT_EQ(Convolve(), 2 * kGiB);
}

TEST_F(WorkspaceSelectionTest, DeterministicSelectionIgnoresFreeMemoryAndTiming) {
  const std::vector<Algorithm> algorithms = {
      {0, kMiB, 1, /*is_deterministic=*/false}, {1, 8 * kGiB, 2}, {2, 2 * kGiB, 9}, {3, 0, 3}};
  StartWithModel(4 * kGiB, {.algorithms = algorithms},
                 {.workspace_cap = 3 * kGiB, .autotune = true, .deterministic = true});
  EXPECT_EQ(Convolve(), 2 * kGiB);
  AllocateBlock(3 * kGiB, nullptr);
  EXPECT_THAT([&] { Convolve(); }, ThrowsError(ErrorCode::kOutOfMemory));
}

TEST_F(WorkspaceSelectionTest, AutotuneSelectsFastestPlanAndReusesItsWorkspaces) {
  StartWithModel(16 * kGiB,
                 {.algorithms = {{0, 5 * kGiB, 30}, {1, kGiB, 20}, {2, 8 * kMiB, 10}, {3, 0, 40}}},
                 {.autotune = true});
  AllocateBlock(8 * kGiB, nullptr);
  for (int side = 24; side < 224; ++side) {
    ConvShape shape = kShape;
    shape.input = {side, side};
    operands_.emplace(pool(), shape, Stream::Legacy());
    ASSERT_EQ(Convolve(kForward, shape), 8 * kMiB);
  }
  EXPECT_LE(usage().peak_held_bytes, 13 * kGiB + 128 * kMiB);
  EXPECT_LT(statistics().memory_calls, 2000);
  EXPECT_EQ(libraries_->statistics().peak_workspace_bytes, 5 * kGiB);
  EXPECT_EQ(convolutions_->statistics().shapes_tuned, 400);
}

TEST_F(WorkspaceSelectionTest, FirstConvolutionReclaimsMemoryForLibraryKernels) {
  for (const std::size_t capacity : {8 * kGiB, 2 * kGiB}) {
    StartWithModel(capacity, {.convolution_kernel_bytes = 520'000'000});
    FreeBlock(AllocateBlock(capacity - 64 * kMiB, nullptr), nullptr);
    Convolve();
    EXPECT_GT(libraries_->statistics().retries, 0);
  }
}

TEST_F(WorkspaceSelectionTest, PlanCacheIsBoundedAndSkipsUnbuildablePlans) {
  StartWithModel(
      kGiB, {.algorithms = {{.build_status = 3000}, {.build_status = 4001}, {1, kMiB}, {2, 0}}},
      {.cached_shapes = 2});
  for (const ConvPass pass : {kForward, kBackwardData, kForward, kBackwardFilter, kForward}) {
    convolutions_->Run(pass, kShape, operands_->tensors(), Stream::Legacy());
  }
  EXPECT_EQ(convolutions_->statistics().plans_built, 3);
  EXPECT_EQ(convolutions_->statistics().cached_shapes, 2);
  EXPECT_EQ(libraries_->statistics().peak_workspace_bytes, kMiB);

  // A plan built for aligned tensors must not be reused for unaligned ones.
  const Buffer padded_input(pool(), kShape.input_bytes() + 4, Stream::Legacy());
  convolutions_->Run(
      kForward, kShape,
      {padded_input.data<float>() + 1, operands_->filter.data(), operands_->output.data()},
      Stream::Legacy());
  EXPECT_THAT([&] { convolutions_->Run(kForward, kShape, {}, Stream::Legacy()); },
              ThrowsError(ErrorCode::kInvalidArgument, "three tensors"));
}

TEST_F(WorkspaceSelectionTest, ConcurrentThreadsSharePlans) {
  StartWithModel(kGiB, {}, {.autotune = true, .cached_shapes = 2});
  std::array<std::thread, 4> threads;
  for (std::thread& thread : threads) {
    thread = StartThread([&] {
      const Operands thread_operands(pool(), kShape, Stream::PerThread());
      for (int i = 0; i < 200; ++i)
        convolutions_->Run(static_cast<ConvPass>(i / 7 % 3), kShape, thread_operands.tensors(),
                           Stream::PerThread());
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(convolutions_->statistics().calls, 800);
  EXPECT_LE(libraries_->statistics().cudnn_handles, 4);
}

}  // namespace
}  // namespace millpond::test
