#include "millpond/c_api.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

class ConvolutionsFromC : public Emulated {
 protected:
  void SetUp() override {
    Emulated::SetUp();
    if (IsSkipped()) return;
    Start({.libraries = {
               .algorithms = {{.number = 1, .workspace_bytes = 8 * kMiB, .microseconds = 10},
                              {.number = 0, .workspace_bytes = kMiB, .microseconds = 20}}}});
    ASSERT_EQ(millpond_create_pool(0, nullptr, &c_pool_), MILLPOND_OK);
    ASSERT_EQ(millpond_create_libraries(c_pool_, &libraries_), MILLPOND_OK);
    ASSERT_EQ(millpond_init_conv_shape(&shape_, sizeof shape_), MILLPOND_OK);
    shape_.in_channels = 4;
    shape_.out_channels = 8;
    shape_.input[0] = shape_.input[1] = 16;
    shape_.filter[0] = shape_.filter[1] = 3;
    for (void** tensor : {&tensors_.input, &tensors_.filter, &tensors_.output})
      ASSERT_EQ(millpond_allocate(c_pool_, kMiB, nullptr, tensor), MILLPOND_OK);
  }
  void TearDown() override {
    millpond_destroy_convolutions(convolutions_);
    millpond_destroy_libraries(libraries_);
    EXPECT_EQ(millpond_destroy_pool(c_pool_), MILLPOND_OK);
    Emulated::TearDown();
  }
  millpond_status RunPass(millpond_conv_pass pass) {
    return millpond_run_convolution(convolutions_, pass, &shape_, &tensors_, nullptr);
  }

  millpond_pool* c_pool_ = nullptr;
  millpond_libraries* libraries_ = nullptr;
  millpond_convolutions* convolutions_ = nullptr;
  millpond_conv_shape shape_{};
  millpond_conv_tensors tensors_{};
};

TEST_F(ConvolutionsFromC, ComputesSizes) {
  shape_.stride[1] = 2;
  shape_.type = MILLPOND_HALF;
  millpond_conv_sizes sizes{};
  ASSERT_EQ(millpond_compute_conv_sizes(&shape_, &sizes, sizeof sizes), MILLPOND_OK);
  EXPECT_THAT(sizes.output, ElementsAre(14, 7, 0));
  EXPECT_EQ(sizes.input_bytes, 4 * 16 * 16 * 2);
  EXPECT_EQ(sizes.filter_bytes, 8 * 4 * 3 * 3 * 2);
  EXPECT_EQ(sizes.output_bytes, 8 * 14 * 7 * 2);
}

TEST_F(ConvolutionsFromC, RunsEachPass) {
  ASSERT_EQ(millpond_create_convolutions(libraries_, nullptr, &convolutions_), MILLPOND_OK);
  for (const millpond_conv_pass pass : {MILLPOND_CONV_FORWARD, MILLPOND_CONV_FORWARD,
                                        MILLPOND_CONV_BACKWARD_DATA, MILLPOND_CONV_BACKWARD_FILTER})
    EXPECT_EQ(RunPass(pass), MILLPOND_OK) << millpond_last_error();
  millpond_conv_statistics counters{};
  ASSERT_EQ(millpond_read_conv_statistics(convolutions_, &counters, sizeof counters), MILLPOND_OK);
  EXPECT_EQ(counters.calls, 4);
  EXPECT_EQ(counters.cached_shapes, 3);
}

TEST_F(ConvolutionsFromC, ChoosesAlgorithmWithinWorkspaceCap) {
  millpond_conv_options options{};
  ASSERT_EQ(millpond_init_conv_options(&options, sizeof options), MILLPOND_OK);
  options.workspace_cap = 2 * kMiB;
  ASSERT_EQ(millpond_create_convolutions(libraries_, &options, &convolutions_), MILLPOND_OK);
  millpond_legacy_choice choice{};
  const auto copy_choice = [](void* context, const millpond_legacy_choice* selected) {
    *static_cast<millpond_legacy_choice*>(context) = *selected;
  };
  ASSERT_EQ(millpond_choose_convolution(convolutions_, MILLPOND_CONV_FORWARD, &shape_, &tensors_,
                                        nullptr, copy_choice, &choice),
            MILLPOND_OK);
  EXPECT_EQ(choice.algorithm, 0);
  EXPECT_EQ(choice.workspace_bytes, kMiB);
}

TEST_F(ConvolutionsFromC, RejectsInvalidArguments) {
  const auto expect_error = [&](millpond_conv_pass pass, const char* expected_message) {
    EXPECT_EQ(RunPass(pass), MILLPOND_INVALID_ARGUMENT);
    EXPECT_THAT(millpond_last_error(), HasSubstr(expected_message));
  };
  expect_error(MILLPOND_CONV_FORWARD, "'convolutions' is null");
  ASSERT_EQ(millpond_create_convolutions(libraries_, nullptr, &convolutions_), MILLPOND_OK);
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  expect_error(static_cast<millpond_conv_pass>(3), "pass=3");
  shape_.groups = 3;
  expect_error(MILLPOND_CONV_FORWARD, "groups must divide");
  shape_ = {};
  expect_error(MILLPOND_CONV_FORWARD, "millpond_init_conv_shape");
}

}  // namespace
}  // namespace millpond::test
