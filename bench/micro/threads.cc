#include "bench/micro/threads.h"

#include <benchmark/benchmark.h>

#include <atomic>
#include <random>
#include <thread>
#include <vector>

#include "bench/allocators/allocator.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kBlocksPerThread = 200'000;
constexpr std::size_t kLiveBlockCount = 64;

// Returns 256 bytes to 2 MiB, the range that every baseline allocator caches.
std::size_t GetBlockSize(std::size_t index) {
  static const std::vector<std::size_t> sizes = [] {
    std::mt19937_64 random(1);
    std::vector<std::size_t> result(256);
    for (std::size_t& size : result) size = 256 + random() % (2 * kMiB >> random() % 12);
    return result;
  }();
  return sizes[index % 256];
}

// Each thread keeps its last kLiveBlockCount blocks allocated. Returns its call count.
std::size_t RunIndependentStreams(Allocator& allocator, CUstream stream, int /*thread_index*/,
                                  std::span<std::atomic<void*>> /*ring*/) {
  std::array<void*, kLiveBlockCount> live{};
  for (std::size_t i = 0; i < kBlocksPerThread + kLiveBlockCount; ++i) {
    void*& slot = live.at(i % kLiveBlockCount);
    if (i >= kLiveBlockCount) allocator.Free(slot, GetBlockSize(i - kLiveBlockCount), stream);
    if (i < kBlocksPerThread) slot = allocator.Allocate(GetBlockSize(i), stream);
  }
  return 2 * kBlocksPerThread;
}

// Thread 0 allocates and thread 1 frees, through `ring`. Returns the thread's call count.
std::size_t RunProducerConsumer(Allocator& allocator, CUstream stream, int thread_index,
                                std::span<std::atomic<void*>> ring) {
  for (std::size_t i = 0; i < kBlocksPerThread; ++i) {
    std::atomic<void*>& slot = ring[i % ring.size()];
    while ((slot.load(std::memory_order_acquire) == nullptr) == (thread_index == 1))
      std::this_thread::yield();
    if (thread_index == 1)
      allocator.Free(slot.load(std::memory_order_relaxed), GetBlockSize(i), stream);
    slot.store(thread_index == 0 ? allocator.Allocate(GetBlockSize(i), stream) : nullptr,
               std::memory_order_release);
  }
  return kBlocksPerThread;
}

void RunTwoThreads(benchmark::State& state, Testbed& testbed,
                   const AllocatorConfig& allocator_config,
                   decltype(&RunIndependentStreams) thread_function) {
  std::vector<CUstream> streams =
      testbed.AddStreams(thread_function == RunIndependentStreams ? 2 : 1);
  const std::unique_ptr<Allocator> allocator = MakeAllocator(allocator_config, streams);
  std::vector<std::atomic<void*>> ring(1024);
  std::atomic<std::size_t> call_count = 0;
  const auto run_thread = [&](int thread_index) {
    const internal::ContextScope scope(testbed.context());
    call_count +=
        thread_function(*allocator, streams[thread_index % streams.size()], thread_index, ring);
  };
  for ([[maybe_unused]] auto iteration : state) {
    std::thread other(run_thread, 1);
    run_thread(0);
    other.join();
  }
  state.SetItemsProcessed(static_cast<std::int64_t>(call_count));
}

}  // namespace

void RegisterThreadBenchmarks(Testbed& testbed) {
  for (const std::string_view name : kAllocatorNames) {
    if (name == "cuda-malloc" || !IsAvailable(name)) continue;
    const AllocatorConfig allocator_config{std::string(name), name == "cub" ? "limit=1TiB" : ""};
    for (const auto& [prefix, thread_function] : {std::pair("OwnStreams/", &RunIndependentStreams),
                                                  std::pair("HandOver/", &RunProducerConsumer)}) {
      benchmark::RegisterBenchmark((prefix + allocator_config.name).c_str(), RunTwoThreads,
                                   std::ref(testbed), allocator_config, thread_function)
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
}

}  // namespace millpond::bench
