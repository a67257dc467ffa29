// CUDA libraries allocate internally while the cache fills the device.
#include <array>
#include <thread>

#include "tests/unmodified/cuda_helpers.h"

namespace {

// Loads the library with dlopen, as frameworks do, so that it is not loaded at startup.
template <typename... Arguments>
int CallLibrary(const char* library, const char* name, Arguments... arguments) {
  void* loaded = dlopen(library, RTLD_NOW);
  if (loaded == nullptr) ADD_FAILURE() << dlerror();
  return loaded == nullptr
             ? -1
             : reinterpret_cast<int (*)(Arguments...)>(dlsym(loaded, name))(arguments...);
}

template <typename... Arguments>
int CallCudnn(const char* name, Arguments... arguments) {
  return CallLibrary("libcudnn.so.9", name, arguments...);
}

void FillDeviceWithCache() {
  std::vector<void*> blocks;
  for (const std::size_t bytes : {256 * kMiB, 2 * kMiB}) {
    for (void* block = nullptr; cudaMallocAsync(&block, bytes, nullptr) == cudaSuccess;)
      blocks.push_back(block);
  }
  cudaGetLastError();
  for (void* block : blocks) ASSERT_SUCCESS(cudaFreeAsync(block, nullptr));
}

TEST(LibraryOomTest, HandleCreationSucceedsInNewThread) {
  REQUIRE_IDLE_DEVICE();
  Malloc(GetFreeBytes() / 3);
  for (const auto& [library, create] :
       {std::pair("libcublas.so.13", "cublasCreate_v2"), {"libcudnn.so.9", "cudnnCreate"}}) {
    FillDeviceWithCache();
    std::thread([library = library, create = create] {
      void* handle = nullptr;
      ASSERT_SUCCESS(cudaSetDevice(0));
      ASSERT_SUCCESS(CallLibrary(library, create, &handle));
    }).join();
  }
}

TEST(LibraryOomTest, FirstConvolutionLoadsKernels) {
  REQUIRE_IDLE_DEVICE();
  ASSERT_SUCCESS(cudaSetDevice(0));
  void* handle = nullptr;
  void* tensor = nullptr;
  void* filter = nullptr;
  void* convolution = nullptr;
  ASSERT_SUCCESS(CallCudnn("cudnnCreate", &handle));
  ASSERT_SUCCESS(CallCudnn("cudnnCreateTensorDescriptor", &tensor));
  ASSERT_SUCCESS(CallCudnn("cudnnCreateFilterDescriptor", &filter));
  ASSERT_SUCCESS(CallCudnn("cudnnCreateConvolutionDescriptor", &convolution));
  const std::array<int, 4> filter_shape = {8, 8, 3, 3};
  const std::array<int, 2> ones = {1, 1};
  ASSERT_SUCCESS(CallCudnn("cudnnSetTensor4dDescriptor", tensor, 0, 0, 4, 8, 32, 32));
  ASSERT_SUCCESS(CallCudnn("cudnnSetFilterNdDescriptor", filter, 0, 0, 4, filter_shape.data()));
  ASSERT_SUCCESS(CallCudnn("cudnnSetConvolutionNdDescriptor", convolution, 2, ones.data(),
                           ones.data(), ones.data(), 1, 0));
  const std::array data = {Malloc(kMiB), Malloc(kMiB), Malloc(kMiB), Malloc(kMiB)};
  FillDeviceWithCache();
  const float one = 1;
  const float zero = 0;
  ASSERT_SUCCESS(CallCudnn("cudnnConvolutionForward", handle, &one, tensor, data[0], filter,
                           data[1], convolution, 0, data[3], kMiB, &zero, tensor, data[2]));
}

TEST(LibraryOomTest, CommunicatorAndLargeBufferAllocationsSucceed) {
  REQUIRE_IDLE_DEVICE();
  FillDeviceWithCache();
  std::array<char, 128> id{};
  void* communicator = nullptr;
  ASSERT_SUCCESS(CallLibrary("libnccl.so.2", "ncclGetUniqueId", &id));
  ASSERT_SUCCESS(CallLibrary("libnccl.so.2", "ncclCommInitRank", &communicator, 1, id, 0));
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle pages = 0;
  ASSERT_SUCCESS(cuMemCreate(&pages, 2 * kGiB, &properties, 0));
}

TEST(StickyErrorTest, HandleCreationFailsAfterKernelFault) {
  Malloc(kMiB);
  if (IsEmulated()) {
    FindEmulator()->RaiseStickyError(0, CUDA_ERROR_ASSERT);
  } else {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    ASSERT_SUCCESS(cuModuleLoadData(
        &module, ".version 7.0\n.target sm_75\n.address_size 64\n.entry fail() { trap; }"));
    ASSERT_SUCCESS(cuModuleGetFunction(&kernel, module, "fail"));
    ASSERT_SUCCESS(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
    cuCtxSynchronize();
  }
  void* handle = nullptr;
  for (int i = 0; i < 2; ++i)
    EXPECT_NE(CallLibrary("libcublas.so.13", "cublasCreate_v2", &handle), 0);
}

}  // namespace
