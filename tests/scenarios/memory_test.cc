// Failures that users have reported for other allocators: fragmentation and limits.
#include <dlfcn.h>

#include <random>

#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using MemoryScenarioTest = Emulated;

TEST_F(MemoryScenarioTest, SmallBlocksDoNotPinLargeFreedBlock) {
  Start({.capacity = 16 * kGiB});
  FreeBlock(AllocateBlock(11 * kGiB, nullptr), nullptr);
  std::vector<Block> allocated;
  for (int i = 0; i < 30; ++i) {
    allocated.push_back(AllocateBlock(16 * kMiB, nullptr));
    MILLPOND_CUDA(MemsetD8Async, AddressOf(allocated.back().pointer), i + 1, 1, nullptr);
  }
  MILLPOND_CUDA(MemsetD8Async, AddressOf(AllocateBlock(11 * kGiB, nullptr).pointer), 0xff, kMiB,
                nullptr);
  for (int i = 0; i < 30; ++i) {
    std::uint8_t byte = 0;
    MILLPOND_CUDA(MemcpyDtoHAsync, &byte, AddressOf(allocated[i].pointer), 1, nullptr);
    EXPECT_EQ(byte, i + 1);
  }
}

TEST_F(MemoryScenarioTest, IncreasingInputSizeFitsWithDefaultOptions) {
  Start({.capacity = 8 * kGiB});
  for (std::size_t side = 160; side <= 224; side += 8) {
    std::vector<Block> activations;
    for (std::size_t layer = 0; layer < 32; ++layer) {
      const std::size_t bytes = side * side * 7800 >> layer / 8;
      const Block workspace = AllocateBlock(bytes * 2, nullptr);
      activations.push_back(AllocateBlock(bytes, nullptr));
      FreeBlock(workspace, nullptr);
      if (side == 160) AllocateBlock(4 * kMiB, nullptr);
    }
    for (; !activations.empty(); activations.pop_back()) {
      const Block gradient = AllocateBlock(activations.back().bytes, nullptr);
      FreeBlock(activations.back(), nullptr);
      FreeBlock(gradient, nullptr);
    }
  }
  const std::size_t peak = statistics().peak_live_bytes;
  EXPECT_GT(peak, 5500 * kMiB);
  EXPECT_LE(usage().held_bytes, peak + peak * 3 / 100 + 64 * kMiB);
}

TEST_F(MemoryScenarioTest, RepeatedStepsOnNearlyFullDeviceStopMakingMemoryCalls) {
  Start({.capacity = 24 * kGiB});
  std::uint64_t calls_when_warm = 0;
  for (int step = 0; step < 200; ++step) {
    std::mt19937_64 random(1);
    std::vector<Block> allocated;
    for (int i = 0; i < 300; ++i) {
      ++machine().clock();
      const std::size_t bytes = 1 + random() % (std::size_t{1} << (20 + random() % 13));
      while (statistics().live_bytes + bytes > 22 * kGiB) {
        std::swap(allocated[random() % allocated.size()], allocated.back());
        FreeBlock(allocated.back(), nullptr);
        allocated.pop_back();
      }
      allocated.push_back(AllocateBlock(bytes, nullptr));
    }
    for (const Block& block : allocated) FreeBlock(block, nullptr);
    if (step == 20) calls_when_warm = counts().memory_calls;
  }
  EXPECT_GT(statistics().peak_live_bytes, 21 * kGiB);
  EXPECT_EQ(counts().memory_calls, calls_when_warm);
  EXPECT_GT(statistics().count(SlowPathStage::kDefragment), 0);
  EXPECT_EQ(statistics().host_waits, 0);
}

TEST_F(MemoryScenarioTest, RuntimeLastErrorIsNeitherSetNorCleared) {
  Start({.capacity = 8 * kGiB, .virtual_memory = emulator::VirtualMemory::kUnsupported});
  void* runtime = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD);
  const auto last_error = reinterpret_cast<int (*)()>(dlsym(runtime, "cudaGetLastError"));
  const auto set_device = reinterpret_cast<int (*)(int)>(dlsym(runtime, "cudaSetDevice"));
  for (const int expected_error : {CUDA_SUCCESS, CUDA_ERROR_INVALID_DEVICE}) {
    // Injects the fault into each driver call in turn, including the allocation.
    int success_count = 0;
    for (int call_index = 1; call_index < 60; ++call_index) {
      pool().EmptyCache();
      FreeBlock(AllocateBlock(5 * kGiB, nullptr), nullptr);
      if (expected_error != CUDA_SUCCESS) set_device(7);
      machine().FailCall(call_index, CUDA_ERROR_OUT_OF_MEMORY, /*persists=*/false);
      try {
        pool().Free(pool().Allocate(6 * kGiB, Stream::Legacy()), Stream::Legacy());
        ++success_count;
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::kDriver) << error.what();
      }
      machine().FailCall(0, CUDA_SUCCESS, false);
      ASSERT_EQ(last_error(), expected_error);
    }
    EXPECT_GT(success_count, 0);
  }
}

TEST_F(MemoryScenarioTest, FractionBoundsWholeProcess) {
  Start({.capacity = 10'989 * kMiB, .context_bytes = 1000 * kMiB}, {.fraction = 0.5});
  for (int i = 0; i < 449; ++i) AllocateBlock(10 * kMiB, nullptr);
  EXPECT_THAT(ExpectOutOfMemory(10 * kMiB, nullptr).what(),
              HasSubstr("fraction option, 5.37 GiB of the device, which counts every pool, the "
                        "context and the libraries"));
  EXPECT_LE(usage().peak_held_bytes + 1000 * kMiB, 5494 * kMiB);
}

TEST_F(MemoryScenarioTest, FractionWarnsOnceIfNvmlDoesNotReportTheProcess) {
  for (const bool reports_processes : {true, false}) {
    testing::internal::CaptureStderr();
    Start({.capacity = kGiB, .reports_processes = reports_processes}, {.fraction = 0.5});
    for (int i = 0; i < 5; ++i) AllocateBlock(100 * kMiB, nullptr);
    EXPECT_EQ(ExpectOutOfMemory(100 * kMiB, nullptr).shortage().bound, Bound::kFraction);
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                testing::MatchesRegex(reports_processes ? "" : "[^\n]*NVML does not[^\n]*\n"));
  }
}

TEST_F(MemoryScenarioTest, FractionDoesNotDependOnProcessStartOrder) {
  for (const auto& [own_fraction, other_fraction] : {std::pair(0.35, 0.20), {0.20, 0.35}}) {
    for (const int other_start_step : {0, 30, 1000}) {
      Start({.capacity = 32 * kGiB, .context_bytes = 512 * kMiB});
      const auto other_bytes = static_cast<std::size_t>(other_fraction * 32 * kGiB);
      if (other_start_step == 0) machine().SetOtherProcessBytes(0, other_bytes);
      pool().SetOptions(Options{.fraction = own_fraction});
      const int block_count = static_cast<int>((own_fraction * 32 * 1024 - 512) / 64);
      for (int i = 0; i < block_count; ++i) {
        if (i == other_start_step) machine().SetOtherProcessBytes(0, other_bytes);
        AllocateBlock(64 * kMiB, nullptr);
      }
      EXPECT_EQ(ExpectOutOfMemory(64 * kMiB, nullptr).shortage().bound, Bound::kFraction);
    }
  }
}

TEST_F(MemoryScenarioTest, VirtualGpuThatRejectsMappingFallsBackToSegments) {
  for (const std::size_t preallocate : {std::size_t{0}, kGiB}) {
    Start({.virtual_memory = emulator::VirtualMemory::kAdvertisedButFailing},
          {.preallocate = preallocate});
    FreeBlock(AllocateBlock(kGiB, nullptr), nullptr);
    AllocateBlock(kKiB, nullptr);
    EXPECT_EQ(statistics().backing, Backing::kSegments);
  }
}

TEST_F(MemoryScenarioTest, LimitedAddressSpaceUsesSmallerReservations) {
  Start({.capacity = 20 * kGiB, .max_reservation_bytes = 8 * kGiB});
  for (int i = 0; i < 6; ++i) AllocateBlock(3 * kGiB, nullptr);
  EXPECT_EQ(statistics().backing, Backing::kVirtualMemory);
  Start({.capacity = 20 * kGiB, .max_reservation_bytes = 8 * kGiB});
  FreeBlock(AllocateBlock(12 * kGiB, nullptr), nullptr);
  AllocateBlock(19 * kGiB, nullptr);
}

TEST_F(MemoryScenarioTest, PoolDoesNotOversubscribeDriverThatSpillsToHost) {
  using enum emulator::VirtualMemory;
  for (const auto memory : {kSupported, kUnsupported}) {
    Start({.capacity = 8 * kGiB, .virtual_memory = memory, .spills_to_host = true});
    for (std::size_t i = 1; i <= 294; ++i) FreeBlock(AllocateBlock(i * 3 * kMiB, nullptr), nullptr);
    EXPECT_LE(usage().peak_held_bytes, memory == kSupported ? kGiB : 8 * kGiB);
    AllocateBlock(5 * kGiB, nullptr);
    EXPECT_EQ(ExpectOutOfMemory(5 * kGiB, nullptr).shortage().bound, Bound::kCard);
  }
}

TEST_F(MemoryScenarioTest, GrowthMakesFewCallsPerGibAndHitMakesNone) {
  Start({});
  constexpr std::size_t kBytes = 5'000'000'000;
  for (int round = 0; round < 20; ++round) {
    std::vector<Block> blocks(10);
    for (Block& block : blocks) block = AllocateBlock(kBytes, nullptr);
    for (const Block& block : blocks) FreeBlock(block, nullptr);
    const std::uint64_t before = counts().memory_calls;
    FreeBlock(AllocateBlock(kBytes, nullptr), nullptr);
    EXPECT_EQ(counts().memory_calls, before);
    pool().EmptyCache();
  }
  EXPECT_EQ(statistics().memory_calls, counts().memory_calls);
  // Calls per GiB: 2 MiB pages would need 2,048, and PyTorch's 20 MiB pages 205.
  EXPECT_LT(counts().memory_calls / (200 * kBytes / kGiB), 100);
}

}  // namespace
}  // namespace millpond::test
