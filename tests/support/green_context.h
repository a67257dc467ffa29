#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#if CUDA_VERSION >= 12050

namespace millpond::test {

// A green context on device 0, with one stream. `find_call(name)` returns a driver function.
class GreenContext {
 public:
  explicit GreenContext(void* (*find_call)(const char*)) : find_call_(find_call) {
    CUdevResource all{};
    CUdevResource partition{};
    unsigned group_count = 1;
    CUdevResourceDesc description = nullptr;
#define MILLPOND_GREEN_CALL(name, ...) \
  EXPECT_EQ(reinterpret_cast<decltype(&(name))>(find_call_(#name))(__VA_ARGS__), CUDA_SUCCESS)
    MILLPOND_GREEN_CALL(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    MILLPOND_GREEN_CALL(cuDevSmResourceSplitByCount, &partition, &group_count, &all, nullptr, 0,
                        16);
    MILLPOND_GREEN_CALL(cuDevResourceGenerateDesc, &description, &partition, 1);
    MILLPOND_GREEN_CALL(cuGreenCtxCreate, &handle_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    MILLPOND_GREEN_CALL(cuCtxFromGreenCtx, &context_, handle_);
    MILLPOND_GREEN_CALL(cuGreenCtxStreamCreate, &stream_, handle_, CU_STREAM_NON_BLOCKING, 0);
  }
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  ~GreenContext() {
    MILLPOND_GREEN_CALL(cuStreamDestroy, stream_);
    MILLPOND_GREEN_CALL(cuGreenCtxDestroy, handle_);
#undef MILLPOND_GREEN_CALL
  }

  CUcontext context() const { return context_; }
  CUstream stream() const { return stream_; }

 private:
  void* (*find_call_)(const char*);
  CUgreenCtx handle_ = nullptr;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
};

}  // namespace millpond::test

#endif
