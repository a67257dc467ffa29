#include "tests/support/random_program.h"

#include <set>
#include <span>

namespace millpond::test {
namespace {

// The maximum page size under kLimit.
constexpr std::size_t kMaxPageBytes = 2 * kMiB;

std::array<std::uintptr_t, 3> GetTagAddresses(const Block& block) {
  const std::uintptr_t start = AddressOf(block.pointer);
  return {start, start + block.bytes / 2, start + block.bytes - 1};
}

void DestroyStream(CUstream stream) {
  if (stream > CU_STREAM_PER_THREAD) MILLPOND_CUDA(StreamDestroy, stream);
}

}  // namespace

void RandomProgramFixture::StartScenario(std::uint64_t seed, int thread_count) {
  using enum emulator::VirtualMemory;
  is_single_threaded_ = thread_count == 1;
  program_count_ = 0;
  uses_graphs_ = is_single_threaded_ && seed % 5 < 2;
  uses_host_memory_ = false;
  limit_bytes_ = kLimit;
  has_peer_ = !UsesRealGpu() && seed % 7 >= 5;
  Start({.devices = 2,
         .virtual_memory = seed % 4 == 3 ? kUnsupported : kSupported,
         .lag = std::uint64_t{4} << seed % 9,
         .seed = seed,
         .mapping_blocks = seed % 5 == 4},
        {.limit = kLimit, .allow_unrecorded_uses = is_single_threaded_ && seed % 3 == 2});
  if (has_peer_) pool().EnablePeerAccess(Device(1));
}

void RandomProgramFixture::EnableHostMemory() {
  uses_host_memory_ = true;
  limit_bytes_ = kLimit / 8;
  pool().UpdateOptions("host_overflow=16MiB,limit=" + std::to_string(limit_bytes_));
}

void RandomProgramFixture::FinishScenario() {
  EXPECT_LE(statistics().peak_held_bytes, kLimit);
  if (!UsesRealGpu()) {
    EXPECT_LE(testbed().GetPeakHeldBytes(), kLimit);
  }
  if (uses_graphs_) WaitForGraphRelease();
  pool().EmptyCache();
  EXPECT_EQ(statistics().held_bytes, 0);
  EXPECT_EQ(statistics().overflow_bytes, 0);
  Stop();
}

RandomProgram::RandomProgram(RandomProgramFixture& fixture, RandomSource random_source)
    : fixture_(fixture),
      random_source_(std::move(random_source)),
      omits_record_use_(pool().options().allow_unrecorded_uses) {
  for (StreamSlot& slot : std::span(stream_slots_).subspan(1)) RecreateStream(slot);
  stream_slots_[0].stream = GetRandomBelow(2) == 0 ? CU_STREAM_LEGACY : CU_STREAM_PER_THREAD;
  for (CUstream& stream : launch_streams_)
    stream = fixture.uses_graphs_ ? fixture.CreateUnattachedStream() : nullptr;
  if (fixture.has_peer_) {
    const internal::ContextScope scope(peer_.emplace(1));
    MILLPOND_CUDA(StreamCreate, &peer_stream_, CU_STREAM_NON_BLOCKING);
  }
  // A failing request calls every callback, so only the first programs register one.
  if (++fixture.program_count_ <= 4)
    on_pressure_ = pool().OnPressure([this](std::size_t /*bytes*/) { HandlePressure(); });
}

RandomProgram::~RandomProgram() {  // NOLINT(bugprone-exception-escape): that fails the test.
  on_pressure_.Reset();
  while (!allocations_.empty()) Free(allocations_.size() - 1);
  for (StreamSlot& slot : stream_slots_) {
    slot.attachment.Reset();
    DestroyStream(slot.stream);
  }
  if (!peer_) return;
  const internal::ContextScope scope(*peer_);
  MILLPOND_CUDA(CtxSynchronize);
  DestroyStream(peer_stream_);
}

void RandomProgram::RunStep() {
  testbed().clock() += GetRandomBelow(3);
  const std::size_t choice = GetRandomBelow(1000);
  if (choice < 10 && fixture_.uses_graphs_) return RecaptureGraph();
  if (choice < 30 && fixture_.uses_graphs_) return LaunchGraph(GetRandomBelow(graphs_.size()));
  if (choice >= 100 && choice < 105 && fixture_.uses_host_memory_) return SuspendAndResume();
  if (choice >= 90 && choice < 100 && fixture_.uses_host_memory_) return SelectRandomTag();
  if (choice < 110) return AllocateWithOtherMethod();
  if (choice < 490 || allocations_.empty()) return Allocate();
  if (choice < 930) return Free(GetRandomBelow(allocations_.size()));
  if (choice < 985) return UseRandomBlock();
  if (choice < 990) return RecreateRandomStream();
  if (choice < 994) return (void)pool().Trim(GetRandomBelow(RandomProgramFixture::kLimit));
  if (choice < 995) return (void)pool().EmptyCache();
  if (choice < 997 && fixture_.is_single_threaded_) return VerifySnapshot();
  pool().SetOptions(Options{.limit = fixture_.limit_bytes_ -
                                     GetRandomBelow(2) * GetRandomBelow(fixture_.limit_bytes_ / 2),
                            .allow_unrecorded_uses = omits_record_use_,
                            .host_overflow = pool().options().host_overflow});
}

std::size_t RandomProgram::PickSize() {
  return 1 +
         GetRandomBelow(std::size_t{1} << (GetRandomBelow(2) == 0 ? 8 + GetRandomBelow(20) : 25)) /
             (RandomProgramFixture::kLimit / fixture_.limit_bytes_);
}

void RandomProgram::RecreateStream(StreamSlot& slot) {
  private_pool_.emplace(pool());
  slot.attachment.Reset();
  DestroyStream(slot.stream);
  MILLPOND_CUDA(StreamCreate, &slot.stream, CU_STREAM_NON_BLOCKING);
  slot.is_attached = GetRandomBelow(3) > 0;
  if (slot.is_attached) slot.attachment = pool().Attach(slot.stream);
}

void RandomProgram::RecreateRandomStream() {
  StreamSlot& slot = stream_slots_.at(1 + GetRandomBelow(stream_slots_.size() - 1));
  for (std::size_t i = allocations_.size(); i-- > 0;) {
    if (allocations_[i].stream == slot.stream ||
        std::ranges::count(allocations_[i].using_streams, slot.stream) > 0)
      Free(i);
  }
  RecreateStream(slot);
}

// On a GPU the testbed's kernels write and check every byte, so no tags are needed.
void RandomProgram::TrackBlock(void* pointer, std::size_t bytes, CUstream stream, Kind kind) {
  if (pointer == nullptr) return;
  EXPECT_EQ(AddressOf(pointer) % kAlignment, 0);
  const Block block = allocations_
                          .emplace_back(Allocation{testbed().BeginBlock(pointer, bytes, stream),
                                                   stream, kind, tag_})
                          .block;
  if (UsesRealGpu()) return;
  for (const std::uintptr_t address : GetTagAddresses(block))
    emulator::Load().WriteByte(address, block.tag);
}

void RandomProgram::Allocate() {
  const std::size_t bytes = PickSize();
  CUstream stream = PickStream();
  remaining_evictions_ = static_cast<int>(GetRandomBelow(8)) - 5;
  try {
    TrackBlock(pool().Allocate(bytes, stream), bytes, stream, Kind::kStreamOrdered);
  } catch (const OutOfMemory& error) {
    remaining_evictions_ = 0;
    if (fixture_.is_single_threaded_) {
      ExpectFailureIsJustified(bytes);
      EXPECT_THROW(TrackBlock(pool().Allocate(bytes, stream), bytes, stream, Kind::kStreamOrdered),
                   OutOfMemory)
          << error.what();
    }
    for (int i = 0; i < 10 && !allocations_.empty(); ++i) Free(GetRandomBelow(allocations_.size()));
  }
  remaining_evictions_ = 0;
}

// A request may fail only if it and the pages under allocated blocks exceed the limit.
void RandomProgram::ExpectFailureIsJustified(std::size_t bytes) {
  const Snapshot snapshot = pool().snapshot();
  if (fixture_.uses_graphs_ || snapshot.statistics.backing == Backing::kSegments) return;
  std::set<std::uintptr_t> pages;
  for (const BlockInfo& block : snapshot.blocks) {
    if (block.state == BlockState::kCached || block.is_stitched) continue;
    if (block.location == BlockLocation::kHost) continue;
    for (auto page = block.address / kMaxPageBytes;
         page <= (block.address + block.size - 1) / kMaxPageBytes; ++page) {
      pages.insert(page);
    }
  }
  EXPECT_GT((pages.size() + 1) * kMaxPageBytes + bytes, pool().options().limit);
}

void RandomProgram::AllocateWithOtherMethod() {
  const std::size_t bytes = 1 + GetRandomBelow(std::size_t{1} << (12 + GetRandomBelow(14)));
  CUstream stream = PickStream();
  try {
    switch (GetRandomBelow(peer_ ? 8 : 6)) {
      case 0:
      case 1:
        return TrackBlock(private_pool_->Allocate(bytes, stream), bytes, stream, Kind::kBound);
      case 2:
        TrackBlock(pool().Allocate(bytes, stream), bytes, stream, Kind::kBound);
        return pool().Bind(allocations_.back().block.pointer, stream);
      case 3:
        return TrackBlock(pool().AllocateForAnyStream(bytes, Client("any")), bytes, stream,
                          Kind::kForAnyStream);
      case 4:
        return TrackBlock(pool().TryAllocate(bytes, stream), bytes, stream, Kind::kStreamOrdered);
      case 5:
        return TrackBlock(pool().AllocateShareable(bytes, stream, Sharing::kIpc), bytes, stream,
                          Kind::kStreamOrdered);
      default:
        const internal::ContextScope scope(*peer_);
        return TrackBlock(pool().Allocate(bytes, peer_stream_), bytes, peer_stream_, Kind::kOnPeer);
    }
  } catch (const OutOfMemory&) {
    private_pool_.emplace(pool());
  }
}

void RandomProgram::UseRandomBlock() {
  Allocation& allocation = allocations_[GetRandomBelow(allocations_.size())];
  if (allocation.kind == Kind::kOnPeer) return;
  allocation.using_streams.push_back(PickStream());
  if (omits_record_use_ || allocation.kind == Kind::kForAnyStream)
    return testbed().OrderStreams(allocation.stream, allocation.using_streams.back());
  fixture_.UseOnStream(allocation.block, allocation.using_streams.back(), allocation.stream);
}

void RandomProgram::Free(std::size_t index) {
  std::swap(allocations_[index], allocations_.back());
  const Allocation allocation = std::move(allocations_.back());
  allocations_.pop_back();
  for (const std::uintptr_t address : GetTagAddresses(allocation.block)) {
    EXPECT_TRUE(UsesRealGpu() || emulator::Load().ReadByte(address) == allocation.block.tag);
  }
  for (CUstream using_stream : allocation.using_streams)
    testbed().ReadBlock(allocation.block, using_stream);
  CUstream stream = allocation.kind == Kind::kStreamOrdered && GetRandomBelow(10) == 0
                        ? PickStream()
                        : allocation.stream;
  if (stream != allocation.stream) testbed().OrderStreams(allocation.stream, stream);
  const internal::ContextScope scope(allocation.kind == Kind::kOnPeer ? *peer_
                                                                      : testbed().context());
  testbed().ReadBlock(allocation.block, stream);
  testbed().EndBlock(allocation.block);
  if (allocation.kind == Kind::kForAnyStream)
    return pool().FreeAfterDevice(allocation.block.pointer);
  if (allocation.kind == Kind::kBound) {
    pool().Free(allocation.block.pointer);
  } else {
    pool().Free(allocation.block.pointer, stream);
  }
  // Only the freeing stream waits for the other uses, and only after the free.
  for (CUstream using_stream :
       omits_record_use_ ? allocation.using_streams : std::vector<CUstream>())
    testbed().OrderStreams(using_stream, stream);
}

// A pressure callback that allocates and frees.
void RandomProgram::HandlePressure() {
  if (std::this_thread::get_id() != thread_ || remaining_evictions_-- <= 0 || allocations_.empty())
    return;
  Free(GetRandomBelow(allocations_.size()));
  pool().Free(pool().TryAllocate(kKiB, stream_slots_[0].stream), stream_slots_[0].stream);
}

void RandomProgram::LaunchGraph(std::size_t graph) {
  if (graphs_.at(graph)) graphs_.at(graph)->Launch(launch_streams_.at(graph < 2 ? 0 : graph));
}

void RandomProgram::RecaptureGraph() {
  const std::size_t graph = GetRandomBelow(graphs_.size());
  graphs_.at(graph).reset();
  if (GetRandomBelow(2) == 0) return;
  const StreamSlot& slot = stream_slots_.at(1 + GetRandomBelow(stream_slots_.size() - 1));
  const Registration announcement = graph < 2 ? pool().AnnounceCapture(slot.stream, graph_pool_)
                                    : slot.is_attached ? pool().AnnounceCapture(slot.stream)
                                                       : Registration();
  graphs_.at(graph) = std::make_unique<Capture>(slot.stream);
  std::vector<Block> blocks;
  try {
    for (int i = 0; i < 12; ++i) {
      blocks.push_back(fixture_.AllocateBlock(
          1 + GetRandomBelow(std::size_t{1} << (16 + GetRandomBelow(9))), slot.stream));
      if (GetRandomBelow(3) == 0) continue;
      std::swap(blocks[GetRandomBelow(blocks.size())], blocks.back());
      fixture_.FreeBlock(blocks.back(), slot.stream);
      blocks.pop_back();
    }
  } catch (const OutOfMemory&) {
    // Ends the capture with fewer blocks.
  }
  for (const Block& block : blocks) fixture_.FreeBlock(block, slot.stream);
  graphs_.at(graph)->End();
}

void RandomProgram::VerifySnapshot() {
  const Snapshot snapshot = pool().snapshot();
  std::size_t requested = 0;
  std::size_t block_count = 0;
  std::size_t for_any_stream = 0;
  for (const Allocation& allocation : allocations_) {
    if (pool().Find(allocation.block.pointer).value().location == BlockLocation::kDevice) {
      requested += allocation.block.bytes;
      ++block_count;
    }
    if (allocation.kind == Kind::kForAnyStream) for_any_stream += allocation.block.bytes;
  }
  EXPECT_EQ(snapshot.statistics.live_bytes, requested);
  EXPECT_EQ(snapshot.statistics.live_blocks, block_count);
  for (const ClientUsage& usage : pool().clients()) EXPECT_EQ(usage.live_bytes, for_any_stream);
  std::size_t listed_bytes = 0;
  std::uintptr_t end = 0;
  for (const BlockInfo& block : snapshot.blocks) {
    EXPECT_LE(std::exchange(end, block.address + block.size), block.address);
    if (!block.is_stitched) listed_bytes += block.size;
  }
  EXPECT_EQ(listed_bytes, snapshot.statistics.held_bytes + snapshot.statistics.suspended_bytes +
                              snapshot.statistics.overflow_bytes);
}

}  // namespace millpond::test
