// Compares the declared cuDNN ABI with NVIDIA's header, if that is installed.
#include "allocator/driver/cudnn_abi.h"

#include <gtest/gtest.h>

#if __has_include(<cudnn.h>)
#include <cudnn.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

TEST(CudnnAbiTest, MatchesNvidiaHeader) {
#define MILLPOND_COMPARE(name, value) EXPECT_EQ(value, static_cast<int>(CUDNN_##name)) << #name;
  MILLPOND_CUDNN_VALUES(MILLPOND_COMPARE)
  using Declared = millpond::cudnn::AlgorithmPerformance;
  using Official = cudnnConvolutionBwdFilterAlgoPerf_t;
  EXPECT_EQ(sizeof(Declared), sizeof(Official));
  EXPECT_EQ(offsetof(Declared, status), offsetof(Official, status));
  EXPECT_EQ(offsetof(Declared, determinism), offsetof(Official, determinism));
  EXPECT_EQ(offsetof(Declared, math_type), offsetof(Official, mathType));
}
#endif
