// Measures single calls through the public APIs, on the emulator with checks disabled or, if
// MILLPOND_TEST_ON_GPU is set, on a GPU. An iteration is one allocation and one free.
#include <benchmark/benchmark.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <vector>

#include "bench/emulator/load.h"
#include "bench/micro/threads.h"
#include "bench/testbed/testbed.h"
#include "millpond/c_api.h"
#include "millpond/millpond.h"
#include "millpond/typed_buffer.h"

namespace millpond::bench {
namespace {

Testbed& GetTestbed() {
  static Testbed& testbed =
      *(std::getenv("MILLPOND_TEST_ON_GPU") != nullptr ? Testbed::CreateReal()
                                                       : Testbed::CreateEmulated({.checks = false}))
           .release();
  return testbed;
}

std::size_t GetHostHeapBytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

void AllocateAndFreeInLoop(benchmark::State& state, Pool& pool, std::size_t bytes, Stream stream) {
  for ([[maybe_unused]] auto iteration : state) pool.Free(pool.Allocate(bytes, stream), stream);
}

void HitAttached(benchmark::State& state) {
  CUstream stream = GetTestbed().AddStream();
  Pool pool(Device(0));
  const Registration attached = pool.Attach(stream);
  AllocateAndFreeInLoop(state, pool, state.range(), stream);
}
BENCHMARK(HitAttached)->Arg(kKiB)->Arg(5 * kMiB);

void HitRaw(benchmark::State& state) {
  CUstream stream = GetTestbed().AddStream();
  Pool pool(Device(0));
  AllocateAndFreeInLoop(state, pool, state.range(), stream);
}
BENCHMARK(HitRaw)->Arg(kKiB)->Arg(5 * kMiB);

void HitPerThreadStream(benchmark::State& state) {
  Pool pool(Device(0));
  AllocateAndFreeInLoop(state, pool, kKiB, Stream::PerThread());
}
BENCHMARK(HitPerThreadStream);

void HitBuffer(benchmark::State& state) {
  Pool pool(Device(0));
  const std::size_t bytes = state.range();
  for ([[maybe_unused]] auto iteration : state) const Buffer buffer(pool, bytes, Stream::Legacy());
}
BENCHMARK(HitBuffer)->Arg(kKiB)->Arg(5 * kMiB);

void HitTypedBuffer(benchmark::State& state) {
  Pool pool(Device(0));
  const std::size_t count = state.range() / sizeof(float);
  for ([[maybe_unused]] auto iteration : state)
    const TypedBuffer<float> buffer(pool, count, Stream::Legacy());
}
BENCHMARK(HitTypedBuffer)->Arg(kKiB)->Arg(5 * kMiB);

void HitFromC(benchmark::State& state) {
  millpond_pool* pool = nullptr;
  if (millpond_create_pool(0, nullptr, &pool) != MILLPOND_OK) {
    return state.SkipWithError(millpond_last_error());
  }
  for ([[maybe_unused]] auto iteration : state) {
    void* pointer = nullptr;
    millpond_allocate(pool, kKiB, nullptr, &pointer);
    millpond_free(pool, pointer, nullptr);
  }
  millpond_destroy_pool(pool);
}
BENCHMARK(HitFromC);

// cuMemAllocAsync and cuMemFreeAsync through the interposer of `millpond run`.
void InterposedInOrder(benchmark::State& state) {
  CUstream stream = state.range() == 0 ? nullptr : GetTestbed().AddStreams(1)[0];
  void* shim = emulator::LoadPlugin("libmillpond_preload.so");
  const auto allocate =
      reinterpret_cast<PFN_cuMemAllocAsync_v11020>(dlsym(shim, "cuMemAllocAsync"));
  const auto free = reinterpret_cast<PFN_cuMemFreeAsync_v11020>(dlsym(shim, "cuMemFreeAsync"));
  for ([[maybe_unused]] auto iteration : state) {
    CUdeviceptr address = 0;
    if (allocate(&address, 4 * kKiB, stream) != CUDA_SUCCESS ||
        free(address, stream) != CUDA_SUCCESS) {
      state.SkipWithError("cuMemAllocAsync or cuMemFreeAsync failed.");
    }
  }
  Pool::Default().EmptyCache();
}
BENCHMARK(InterposedInOrder)->ArgName("own_stream")->DenseRange(0, 1);

// Cycles 64 blocks through a pool that has state.range() allocated blocks of random sizes, with a
// free block after every fourth.
void AmongLiveBlocks(benchmark::State& state) {
  const Stream stream = Stream::Legacy();
  std::mt19937_64 random(1);
  const auto sample_size = [&] { return 1 + random() % (8 * kKiB); };
  const std::size_t count = state.range();
  std::vector<void*> free_blocks(count / 4);
  const std::size_t initial_host_bytes = GetHostHeapBytes();
  Pool pool(Device(0));
  for (std::size_t i = 0; i < count; ++i) {
    benchmark::DoNotOptimize(pool.Allocate(sample_size(), stream));
    if (i % 4 == 3) free_blocks[i / 4] = pool.Allocate(sample_size(), stream);
  }
  for (void* block : free_blocks) pool.Free(block, stream);
  state.counters["host_bytes_per_block"] =
      static_cast<double>(GetHostHeapBytes() - initial_host_bytes) / static_cast<double>(count);

  std::vector<std::size_t> sizes(1024);
  for (std::size_t& size : sizes) size = sample_size();
  std::vector<void*> transient_blocks(64);
  std::size_t iteration_index = 0;
  for ([[maybe_unused]] auto iteration : state) {
    void*& slot = transient_blocks[iteration_index % 64];
    pool.Free(slot, stream);
    slot = pool.Allocate(sizes[iteration_index++ % 1024], stream);
  }
}
BENCHMARK(AmongLiveBlocks)->RangeMultiplier(10)->Range(100, 1'000'000);

// Each allocation reuses a block that the other stream freed and has finished using.
void MissOtherStream(benchmark::State& state) {
  const std::vector<CUstream> streams = GetTestbed().AddStreams(2);
  Pool pool(Device(0), {.limit = 64 * kMiB});
  std::size_t iteration_index = 0;
  for ([[maybe_unused]] auto iteration : state) {
    CUstream stream = streams[iteration_index++ % 2];
    pool.Free(pool.Allocate(64 * kMiB, stream), stream);
    GetTestbed().clock() += 100;
  }
}
BENCHMARK(MissOtherStream);

void MissStitch(benchmark::State& state) {
  const Stream stream = Stream::Legacy();
  Pool pool(Device(0), {.limit = kGiB});
  std::vector<void*> blocks(16);
  for (void*& block : blocks) block = pool.Allocate(64 * kMiB, stream);
  for (std::size_t i = 0; i < blocks.size(); i += 2) pool.Free(blocks[i], stream);
  AllocateAndFreeInLoop(state, pool, 256 * kMiB, stream);
}
BENCHMARK(MissStitch);

void MissGrowAndRelease(benchmark::State& state) {
  Pool pool(Device(0));
  for ([[maybe_unused]] auto iteration : state) {
    pool.Free(pool.Allocate(64 * kMiB, Stream::Legacy()), Stream::Legacy());
    pool.EmptyCache();
  }
}
BENCHMARK(MissGrowAndRelease);

void HitPinned(benchmark::State& state) {
  Pool pinned(Device(0), Memory::kPinnedHost);
  CUstream stream = GetTestbed().AddStream();
  for ([[maybe_unused]] auto iteration : state) {
    pinned.Free(pinned.Allocate(kKiB, stream), stream);
    GetTestbed().clock().store(GetTestbed().clock() + 1, std::memory_order_relaxed);
  }
}
BENCHMARK(HitPinned);

// Acquires and releases a handle, including the library calls that this makes.
template <auto Acquire>
void AcquireHandle(benchmark::State& state) {
  CUstream stream = GetTestbed().AddStream();
  Pool pool(Device(0));
  const Registration attached = state.range() != 0 ? pool.Attach(stream) : Registration();
  Libraries libraries(pool);
  (void)(libraries.*Acquire)(stream);
  for ([[maybe_unused]] auto iteration : state) (void)(libraries.*Acquire)(stream);
}
BENCHMARK(AcquireHandle<&Libraries::Cublas>)
    ->Name("BorrowCublas")
    ->ArgName("attached")
    ->DenseRange(0, 1);
BENCHMARK(AcquireHandle<&Libraries::CublasLt>)
    ->Name("BorrowCublasLt")
    ->ArgName("attached")
    ->DenseRange(0, 1);
BENCHMARK(AcquireHandle<&Libraries::Cudnn>)
    ->Name("BorrowCudnn")
    ->ArgName("attached")
    ->DenseRange(0, 1);

void ChooseCachedPlan(benchmark::State& state) {
  const ConvShape shape{.batch = 8,
                        .in_channels = 64,
                        .out_channels = 64,
                        .input = {56, 56},
                        .filter = {3, 3},
                        .padding = {1, 1}};
  const Stream stream = Stream::Legacy();
  Pool pool(Device(0));
  Libraries libraries(pool);
  Convolutions convolutions(libraries);
  const Buffer buffer(pool, shape.input_bytes(), stream);
  const auto choose = [&] {
    convolutions.Choose(ConvPass::kForward, shape, {buffer.data(), buffer.data(), buffer.data()},
                        stream);
  };
  choose();
  for ([[maybe_unused]] auto iteration : state) choose();
}
BENCHMARK(ChooseCachedPlan);

// Enqueues a forward pass whose plan is cached, including cuDNN's own time.
template <bool kUsesCApi>
void RunConvolution(benchmark::State& state) {
  const int extent = static_cast<int>(state.range());
  const ConvShape shape{
      .in_channels = 64, .out_channels = 64, .input = {extent, extent}, .filter = {3, 3}};
  millpond_conv_shape c_shape{};
  millpond_init_conv_shape(&c_shape, sizeof c_shape);
  c_shape.in_channels = shape.in_channels;
  c_shape.out_channels = shape.out_channels;
  std::ranges::copy(shape.input, c_shape.input);
  std::ranges::copy(shape.filter, c_shape.filter);

  const Stream stream = Stream::Legacy();
  Pool pool(Device(0));
  Libraries libraries(pool);
  Convolutions convolutions(libraries);
  const Buffer input(pool, shape.input_bytes(), stream);
  const Buffer filter(pool, shape.filter_bytes(), stream);
  const Buffer output(pool, shape.output_bytes(), stream);
  const millpond_conv_tensors tensors{input.data(), filter.data(), output.data()};
  const auto run_pass = [&] {
    if constexpr (kUsesCApi) {
      // The C handle is the object's address.
      if (millpond_run_convolution(reinterpret_cast<millpond_convolutions*>(&convolutions),
                                   MILLPOND_CONV_FORWARD, &c_shape, &tensors,
                                   nullptr) != MILLPOND_OK) {
        state.SkipWithError(millpond_last_error());
      }
    } else {
      convolutions.Run(ConvPass::kForward, shape, {tensors.input, tensors.filter, tensors.output},
                       stream);
    }
  };
  run_pass();
  for ([[maybe_unused]] auto iteration : state) run_pass();
}
BENCHMARK(RunConvolution<false>)->Name("RunConvolution")->Arg(8)->Arg(224);
BENCHMARK(RunConvolution<true>)->Name("RunConvolutionFromC")->Arg(8)->Arg(224);

}  // namespace
}  // namespace millpond::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  millpond::bench::RegisterThreadBenchmarks(millpond::bench::GetTestbed());
  benchmark::AddCustomContext("device", millpond::bench::Testbed::GetDeviceName());
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
