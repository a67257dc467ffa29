#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "allocator/platform/process.h"
#include "tests/support/capture.h"
#include "tests/support/contents.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceSuspendTest = AnyDevice;
using SuspendTest = Emulated;

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

FilledBlock AllocateTagged(Pool& pool, const char* tag, std::size_t bytes) {
  const Registration scope = pool.TagAllocations(tag);
  return {pool, bytes};
}

// Fills a pool that has a limit of 16 MiB, so that the last block needs an alias mapping.
std::vector<FilledBlock> AllocateWithAlias(Pool& pool) {
  std::vector<FilledBlock> blocks;
  std::vector<void*> separators;
  for (int i = 0; i < 4; ++i) {
    separators.push_back(pool.Allocate(2 * kMiB, nullptr));
    blocks.emplace_back(pool.Allocate(2 * kMiB, nullptr), 5000);
  }
  for (void* pointer : separators) pool.Free(pointer, nullptr);
  blocks.emplace_back(pool, 8 * kMiB);
  EXPECT_TRUE(pool.Find(blocks.back().pointer()).value().is_stitched);
  return blocks;
}

TEST_F(AnyDeviceSuspendTest, KeepsContentsAndCopiesOnlyAllocatedBytes) {
  std::vector<FilledBlock> blocks;
  std::vector<void*> freed_pointers;
  std::size_t aligned_bytes = 0;
  for (const std::size_t bytes : {std::size_t{1}, 70 * kKiB + 3, 3 * kMiB + 1, 35 * kMiB}) {
    blocks.emplace_back(pool(), bytes);
    aligned_bytes += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    freed_pointers.push_back(pool().Allocate(bytes, nullptr));
  }
  for (void* pointer : freed_pointers) pool().Free(pointer, nullptr);
  const Statistics before = statistics();

  const SuspendResult result = pool().Suspend();
  EXPECT_EQ(result.released_bytes, before.held_bytes);
  EXPECT_EQ(result.copied_bytes, aligned_bytes);
  EXPECT_EQ(result.shared_bytes, 0);
  const Statistics suspended = statistics();
  EXPECT_EQ(suspended.held_bytes + suspended.live_bytes + suspended.cached_bytes, 0);
  EXPECT_GE(suspended.host_copy_bytes, aligned_bytes);
  EXPECT_EQ(pool().Find(blocks[0].pointer()).value().location, BlockLocation::kSuspended);
  EXPECT_EQ(pool().Suspend().copied_bytes, 0);

  pool().Resume();
  for (const FilledBlock& block : blocks) EXPECT_TRUE(block.IsIntact());
  EXPECT_EQ(statistics().live_bytes, before.live_bytes);
  EXPECT_EQ(statistics().live_blocks, blocks.size());
  EXPECT_EQ(statistics().held_bytes, suspended.suspended_bytes);
  EXPECT_EQ(statistics().suspended_bytes + statistics().host_copy_bytes, 0);
}

TEST_F(AnyDeviceSuspendTest, RemappedBlockKeepsItsAddressAndContents) {
  UpdateOptions("limit=16MiB");
  const Registration scope = pool().TagAllocations("weights");
  const std::vector<FilledBlock> blocks = AllocateWithAlias(pool());
  EXPECT_EQ(
      pool().Suspend({{{"weights", SuspendAction::kKeep}}, SuspendAction::kLeave}).copied_bytes,
      16 * kMiB);
  EXPECT_EQ(statistics().held_bytes, 0);
  pool().Resume();
  for (const FilledBlock& block : blocks) EXPECT_TRUE(block.IsIntact());
}

TEST_F(AnyDeviceSuspendTest, GraphCapturedBeforeSuspendReplaysAfterResume) {
  CUstream stream = CreateUnattachedStream();
  const FilledBlock input(pool(), 3 * kMiB);
  Capture graph(stream);
  FreeBlock(AllocateBlock(20 * kMiB, stream), stream);
  pool().RecordUse(input.pointer(), stream);
  graph.End();
  graph.Launch();
  // The graph retains the block, so its contents are still needed.
  pool().Free(input.pointer(), nullptr);

  EXPECT_EQ(pool().Suspend().copied_bytes, 3 * kMiB);
  EXPECT_EQ(statistics().held_bytes + statistics().pending_bytes + statistics().cached_bytes, 0);
  pool().Resume();
  graph.Launch();
  testbed().Synchronize();
  EXPECT_TRUE(input.IsIntact());
}

TEST_F(AnyDeviceSuspendTest, TagsAreKeptDiscardedLeftAndResumedSeparately) {
  const FilledBlock untagged(pool(), 5 * kMiB);
  const FilledBlock weights = AllocateTagged(pool(), "weights", 7 * kMiB);
  const FilledBlock cache = AllocateTagged(pool(), "cache", 9 * kMiB);
  const SuspendResult result =
      pool().Suspend({{{"cache", SuspendAction::kDiscard}, {"", SuspendAction::kLeave}}});
  EXPECT_EQ(result.copied_bytes, 7 * kMiB);
  EXPECT_EQ(statistics().live_bytes, 5 * kMiB);
  EXPECT_TRUE(untagged.IsIntact());
  EXPECT_TRUE(FilledBlock(pool(), kMiB).IsIntact());

  pool().Resume({.tags = {{"weights"}}});
  EXPECT_TRUE(weights.IsIntact());
  EXPECT_THAT([&] { AllocateTagged(pool(), "cache", kKiB); },
              ThrowsError(ErrorCode::kInvalidArgument, "the tag 'cache' is suspended"));
  pool().Resume();
  EXPECT_TRUE(FilledBlock(cache.pointer(), 9 * kMiB).IsIntact());
}

TEST_F(AnyDeviceSuspendTest, BlocksWithDifferentTagsShareNoPage) {
  std::map<std::uintptr_t, std::string> tags_by_page;
  for (const std::size_t bytes : {kKiB, 3 * kMiB, 100 * kKiB, 5 * kMiB}) {
    for (const char* tag : {"a", "", "b"}) {
      const Registration outer_scope = pool().TagAllocations("b");
      const Registration scope = pool().TagAllocations(tag);
      const std::uintptr_t address = AddressOf(pool().Allocate(bytes, nullptr));
      for (const std::uintptr_t byte : {address, address + bytes - 1}) {
        EXPECT_EQ(tags_by_page.emplace(byte / (2 * kMiB), tag).first->second, tag);
      }
    }
  }
}

TEST_F(AnyDeviceSuspendTest, TagScopeAppliesOnlyToItsThread) {
  const Registration scope = pool().TagAllocations("cache");
  std::optional<FilledBlock> block;
  RunOnAnotherThread([&] { block.emplace(pool(), kMiB); });
  pool().Suspend({{{"cache", SuspendAction::kDiscard}}});
  pool().Resume();
  EXPECT_TRUE(block.value().IsIntact());
}

TEST_F(AnyDeviceSuspendTest, BlocksFreedDuringSuspensionAreNotRestored) {
  const FilledBlock first(pool(), kKiB);
  void* middle = pool().Allocate(kKiB, nullptr);
  const FilledBlock last(pool(), kKiB);
  void* large = pool().Allocate(12 * kMiB, nullptr);
  pool().Suspend();
  pool().Free(middle, nullptr);
  pool().Free(large, CreateUnattachedStream());
  EXPECT_EQ(pool().EmptyCache(), 0);
  EXPECT_EQ(statistics().live_bytes, 0);
  pool().Resume();
  EXPECT_TRUE(first.IsIntact() && last.IsIntact());
  EXPECT_EQ(statistics().held_bytes, 2 * kMiB);
  EXPECT_EQ(statistics().live_bytes, 2 * kKiB);
  EXPECT_EQ(statistics().suspended_bytes, 0);
}

TEST_F(AnyDeviceSuspendTest, RetainedHostMemoryIsReusedUntilAPlainResume) {
  const FilledBlock block(pool(), 40 * kMiB);
  std::set<std::size_t> host_sizes;
  for (int cycle = 0; cycle < 2; ++cycle) {
    pool().Suspend();
    host_sizes.insert(statistics().host_copy_bytes);
    pool().Resume({.retain_host_memory = true});
    host_sizes.insert(statistics().host_copy_bytes);
  }
  EXPECT_TRUE(block.IsIntact());
  EXPECT_THAT(host_sizes, ElementsAre(64 * kMiB));
  if (!UsesRealGpu()) {
    EXPECT_EQ(emulator::Load().ReadUsage(0).pinned_bytes, 64 * kMiB);
  }
  pool().Resume({.tags = {{""}}});
  EXPECT_EQ(statistics().host_copy_bytes, 64 * kMiB);
  pool().Resume();
  EXPECT_EQ(statistics().host_copy_bytes, 0);
}

TEST_F(AnyDeviceSuspendTest, ExportedAndShareablePagesStayAndAreReported) {
  const FilledBlock exported(pool(), kKiB);
  const FilledBlock same_page(pool(), kKiB);
  const FilledBlock shareable(pool().AllocateShareable(kMiB, nullptr, Sharing::kDescriptor), kMiB);
  const FilledBlock other(pool(), 6 * kMiB);
  pool().Export(exported.pointer());
  EXPECT_EQ(pool().Suspend().shared_bytes, 4 * kMiB);
  EXPECT_EQ(statistics().held_bytes, 4 * kMiB);
  EXPECT_TRUE(exported.IsIntact() && shareable.IsIntact());
  EXPECT_THAT([&] { pool().Export(other.pointer()); },
              ThrowsError(ErrorCode::kInvalidArgument, "suspended"));

  // An importer may write the block meanwhile.
  MILLPOND_CUDA(MemsetD8Async, exported.address(), 7, kKiB, nullptr);
  pool().Resume();
  EXPECT_FALSE(exported.IsIntact());
  EXPECT_TRUE(same_page.IsIntact() && other.IsIntact());
}

TEST_F(AnyDeviceSuspendTest, InvalidCallsFailWithTheCause) {
  const FilledBlock block(pool(), kKiB);
  CUstream stream = CreateUnattachedStream();
  Capture graph(stream);
  FreeBlock(AllocateBlock(kKiB, stream), stream);
  EXPECT_THAT([&] { pool().Suspend(); }, ThrowsError(ErrorCode::kInvalidArgument, "graph capture"));
  graph.End();
  EXPECT_THAT(
      [&] {
        pool().Suspend({{{"typo", SuspendAction::kLeave}}});
      },
      ThrowsError(ErrorCode::kInvalidArgument, "no tag 'typo'"));
  EXPECT_THAT([] { Pool(Device(0), {.debug = true}).Suspend(); },
              ThrowsError(ErrorCode::kInvalidArgument, "virtual memory management"));
  pool().Suspend();
  EXPECT_THAT([&] { static_cast<void>(pool().Allocate(kKiB, nullptr)); },
              ThrowsError(ErrorCode::kInvalidArgument, "untagged memory is suspended"));
  for (int i = 0; i < 126; ++i) pool().TagAllocations(std::to_string(i)).Reset();
  EXPECT_THAT([&] { pool().TagAllocations("last").Reset(); },
              ThrowsError(ErrorCode::kInvalidArgument, "at most 126"));
}

TEST_F(SuspendTest, ReleasesAllDeviceMemoryAfterTheWorkOfEveryDevice) {
  Start({.devices = 2, .lag = 1'000'000});
  Libraries libraries(pool());
  static_cast<void>(libraries.Cublas(nullptr));
  PrivatePool private_pool(pool());
  pool().Free(private_pool.Allocate(8 * kMiB, nullptr));
  pool().EnablePeerAccess(Device(1));
  const Block block{pool().Allocate(4 * kMiB, nullptr), 4 * kMiB};
  const internal::Context peer(1);
  const auto read_on_peer = [&] {
    const internal::ContextScope scope(peer);
    testbed().ReadBlock(block, nullptr);
  };
  read_on_peer();
  pool().Suspend();
  EXPECT_EQ(usage().held_bytes + usage().library_bytes + usage().pinned_bytes, 0);
  pool().Resume();
  read_on_peer();
  pool().Suspend();
}

TEST_F(SuspendTest, EmulatorReportsAccessToSuspendedAddress) {
  Start({});
  const FilledBlock block(pool(), kKiB);
  pool().Suspend();
  testbed().ReadBlock({block.pointer(), kKiB}, nullptr);
  EXPECT_THROW(block.IsIntact(), Error);
  EXPECT_THAT(testbed().TakeViolations().examples,
              ElementsAre(HasSubstr("suspended"), HasSubstr("suspended")));
}

TEST_F(SuspendTest, ResumeOnFullDeviceFailsAndCanBeRepeated) {
  Start({.capacity = 64 * kMiB});
  const FilledBlock first = AllocateTagged(pool(), "first", 24 * kMiB);
  const FilledBlock second = AllocateTagged(pool(), "second", 16 * kMiB);
  pool().Suspend();
  machine().SetOtherProcessBytes(0, 32 * kMiB);
  EXPECT_THAT([&] { pool().Resume(); }, ThrowsError(ErrorCode::kOutOfMemory, "other processes"));
  EXPECT_EQ(usage().held_bytes, 0);
  machine().SetOtherProcessBytes(0, 0);
  UpdateOptions("limit=32MiB");
  EXPECT_THAT([&] { pool().Resume(); }, ThrowsError(ErrorCode::kOutOfMemory, "limit"));
  UpdateOptions("limit=default");

  Pool other_pool(Device(0));
  other_pool.Free(other_pool.Allocate(48 * kMiB, nullptr), nullptr);
  pool().Resume();
  EXPECT_TRUE(first.IsIntact() && second.IsIntact());
}

TEST_F(SuspendTest, PressureCallbackCanSuspendAnotherTag) {
  Start({.capacity = 32 * kMiB});
  const FilledBlock idle_model = AllocateTagged(pool(), "idle", 20 * kMiB);
  const Registration callback = pool().OnPressure([&](std::size_t /*bytes*/) {
    EXPECT_THAT([&] { pool().Suspend(); },
                ThrowsError(ErrorCode::kInvalidArgument, "during an allocation"));
    pool().Suspend({{{"", SuspendAction::kLeave}}});
  });
  pool().Free(pool().Allocate(20 * kMiB, nullptr), nullptr);
  pool().Resume();
  EXPECT_TRUE(idle_model.IsIntact());
}

TEST_F(SuspendTest, CopyLargerThanHostMemoryFailsAndSuspendsNothing) {
  const std::size_t bytes = internal::GetHostMemoryBytes();
  Start({.capacity = 2 * bytes});
  const FilledBlock small(pool(), kMiB);
  {
    const Registration scope = pool().TagAllocations("huge");
    static_cast<void>(pool().Allocate(bytes, nullptr));
  }
  EXPECT_THAT([&] { pool().Suspend(); },
              ThrowsError(ErrorCode::kOutOfMemory, "Out of host memory"));
  EXPECT_TRUE(small.IsIntact() && FilledBlock(pool(), kKiB).IsIntact());
  EXPECT_EQ(statistics().host_copy_bytes + statistics().suspended_bytes, 0);
  pool().Suspend({{{"huge", SuspendAction::kDiscard}}});
  pool().Resume();
  EXPECT_TRUE(small.IsIntact());
}

TEST_F(SuspendTest, RejectedHostMappingFailsAndSuspendsNothing) {
  if (kIsSanitized) GTEST_SKIP() << "A sanitizer aborts when its own mapping is rejected.";
  Start({}, {.idle_seconds = 0});
  const FilledBlock block(pool().Allocate(256 * kMiB, nullptr), kMiB);
  {
    rlimit original{};
    getrlimit(RLIMIT_AS, &original);
    const absl::Cleanup restore = [&] { setrlimit(RLIMIT_AS, &original); };
    std::size_t page_count = 0;
    std::ifstream("/proc/self/statm") >> page_count;
    const rlimit lowered{page_count * getpagesize() + 100 * kMiB, original.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &lowered), 0);
    EXPECT_THAT([&] { pool().Suspend(); },
                ThrowsError(ErrorCode::kOutOfMemory, "rejected a mapping"));
  }
  EXPECT_TRUE(block.IsIntact());
  EXPECT_EQ(statistics().host_copy_bytes, 0);
}

TEST_F(SuspendTest, WorksWhenNoMemoryCanBePinned) {
  Start({.pinned_capacity = 0});
  const FilledBlock block(pool(), 5 * kMiB);
  for (int cycle = 0; cycle < 2; ++cycle) {
    pool().Suspend();
    pool().Resume({.retain_host_memory = true});
  }
  EXPECT_TRUE(block.IsIntact());
}

// Each call of two cycles fails in turn. Suspend is then repeated or abandoned, and Resume
// repeated.
TEST_F(SuspendTest, NoFailedDriverCallLosesData) {
  for (const auto& [error, is_persistent] :
       {std::pair(CUDA_ERROR_OUT_OF_MEMORY, false), std::pair(CUDA_ERROR_UNKNOWN, false),
        std::pair(CUDA_ERROR_UNKNOWN, true)}) {
    std::uint64_t call_index = 0;
    const std::uint64_t call_stride = kIsSanitized ? 7 : 1;
    for (bool has_injected_fault = true; has_injected_fault && !HasFailure();) {
      call_index += call_stride;
      SCOPED_TRACE(::testing::Message() << "call " << call_index << ", " << is_persistent);
      Start({}, {.limit = 8 * kMiB, .idle_seconds = 0});
      std::vector<FilledBlock> blocks = {AllocateTagged(pool(), "tag", kKiB)};
      const Registration scope = pool().TagAllocations("large");
      void* first = pool().Allocate(2 * kMiB, nullptr);
      blocks.emplace_back(pool().Allocate(2 * kMiB, nullptr), kKiB);
      void* last = pool().Allocate(2 * kMiB, nullptr);
      for (void* pointer : {first, last}) pool().Free(pointer, nullptr);
      blocks.emplace_back(pool().Allocate(2 * kMiB + 1, nullptr), kKiB);
      ASSERT_TRUE(pool().Find(blocks.back().pointer()).value().is_stitched);

      const auto has_failed = [](const std::function<void()>& call) {
        try {
          call();
          return false;
        } catch (const Error& failure) {
          EXPECT_THAT(failure.what(), ::testing::ContainsRegex("cu|CUDA|Out of|driver"));
          machine().FailCall(0, CUDA_SUCCESS, false);
          return true;
        }
      };
      const std::uint64_t start = counts().calls;
      machine().FailCall(call_index, error, is_persistent);
      for (const bool retain_host_memory : {true, false}) {
        const auto resume = [&] { pool().Resume({.retain_host_memory = retain_host_memory}); };
        if (has_failed([&] { pool().Suspend(); }) && error == CUDA_ERROR_OUT_OF_MEMORY) {
          pool().Suspend();
          EXPECT_EQ(usage().held_bytes, 0);
        }
        if (has_failed(resume)) {
          if (is_persistent) pool().Suspend();
          resume();
        }
      }
      machine().FailCall(0, CUDA_SUCCESS, false);
      has_injected_fault = counts().calls - start >= call_index;

      for (const FilledBlock& block : blocks) EXPECT_TRUE(block.IsIntact());
      EXPECT_EQ(statistics().live_bytes, 4 * kMiB + kKiB + 1);
      EXPECT_EQ(statistics().held_bytes, usage().held_bytes);
      Stop();
      EXPECT_EQ(usage().pinned_bytes, 0);
    }
    EXPECT_GT(call_index, 100);
  }
}

}  // namespace
}  // namespace millpond::test
