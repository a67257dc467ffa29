// Memory shared with other processes, peer devices and the host.
#include <unistd.h>

#include <cstring>

#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceSharingTest = AnyDevice;
using SharingTest = Emulated;

constexpr std::size_t kSharedBytes = 100 * kMiB + 1;

TEST_F(AnyDeviceSharingTest, ShareableBlockIsOneAllocationInFragmentedPool) {
  UpdateOptions("limit=512MiB");
  FragmentPool(8, 32 * kMiB, nullptr);
  for (const Sharing sharing : {Sharing::kIpc, Sharing::kDescriptor}) {
    const Block block = testbed().BeginBlock(
        pool().AllocateShareable(kSharedBytes, Stream::Legacy(), sharing), kSharedBytes, nullptr);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    MILLPOND_CUDA(MemGetAddressRange, &base, &size, AddressOf(block.pointer) + kSharedBytes - 1);
    EXPECT_EQ(base, AddressOf(block.pointer));
    EXPECT_EQ(size % (2 * kMiB), 0);
    if (sharing == Sharing::kIpc) {
      CUipcMemHandle exported{};
      MILLPOND_CUDA(IpcGetMemHandle, &exported, base);
    } else {
      CUmemGenericAllocationHandle handle = 0;
      int descriptor = -1;
      MILLPOND_CUDA(MemRetainAllocationHandle, &handle, block.pointer);
      MILLPOND_CUDA(MemExportToShareableHandle, &descriptor, handle,
                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
      MILLPOND_CUDA(MemRelease, handle);
      EXPECT_EQ(close(descriptor), 0);
    }
    FreeBlock(block, nullptr);
    // The block's memory is reusable only after its release to the driver.
    FreeBlock(AllocateBlock(256 * kMiB, nullptr), nullptr);
  }
  EXPECT_LE(statistics().peak_held_bytes, 512 * kMiB);
}

TEST_F(SharingTest, FreedShareableBlocksDoNotAccumulate) {
  Start({});
  for (int i = 0; i < 50; ++i) {
    pool().Free(pool().AllocateShareable(kSharedBytes, Stream::Legacy(), Sharing::kDescriptor),
                Stream::Legacy());
    machine().clock() += 100;
  }
  EXPECT_LT(usage().peak_held_bytes, 3 * kSharedBytes);
  Start({.virtual_memory = emulator::VirtualMemory::kUnsupported});
  EXPECT_THAT([&] { (void)pool().AllocateShareable(1, Stream::Legacy(), Sharing::kDescriptor); },
              ThrowsError(ErrorCode::kInvalidArgument, "kIpc"));
}

TEST_F(SharingTest, PeerAccessCoversExistingAndLaterMappings) {
  using enum emulator::VirtualMemory;
  for (const auto memory : {kSupported, kUnsupported}) {
    Start({.capacity = 4 * kGiB, .devices = 2, .virtual_memory = memory});
    const internal::Context peer(1);
    CUstream peer_stream = nullptr;
    {
      const internal::ContextScope scope(peer);
      MILLPOND_CUDA(StreamCreate, &peer_stream, CU_STREAM_NON_BLOCKING);
    }
    const auto use_on_peer = [&](const Block& block) {
      testbed().OrderStreams(nullptr, peer_stream);
      pool().RecordUse(block.pointer, peer_stream);
      const internal::ContextScope scope(peer);
      testbed().ReadBlock(block, peer_stream);
    };
    std::vector<Block> blocks = FragmentPool(7, 256 * kMiB, nullptr);
    blocks.push_back(AllocateBlock(kGiB, nullptr));
    use_on_peer(blocks.back());
    EXPECT_EQ(machine().TakeViolations().size(), 1);

    pool().EnablePeerAccess(Device(1));
    pool().EnablePeerAccess(Device(1));
    blocks.push_back(AllocateBlock(kGiB, nullptr));
    EXPECT_EQ(statistics().count(SlowPathStage::kDefragment), memory == kSupported ? 2 : 0);
    for (const Block& block : blocks) use_on_peer(block);
    for (const Block& block : blocks) FreeBlock(block, nullptr);
    AllocateBlock(3 * kGiB, nullptr);
    pool().Free(pool().Allocate(kMiB, peer_stream), peer_stream);
    Stop();
  }
  Start({.devices = 2, .supports_peer_access = false});
  EXPECT_THAT([&] { pool().EnablePeerAccess(Device(1)); },
              ThrowsError(ErrorCode::kInvalidArgument, "no path"));
}

TEST_F(AnyDeviceSharingTest, PinnedMemoryIsNotReusedBeforeItsCopyEnds) {
  Pool pinned(Device(0), Memory::kPinnedHost, {.limit = 4 * kMiB});
  CUstream stream = CreateUnattachedStream();
  const Registration attached = pinned.Attach(stream);
  const Buffer target(pool(), 2 * kMiB, stream);
  std::vector<void*> addresses;
  for (int round = 1; round <= 3; ++round) {
    const Buffer staging(pinned, 2 * kMiB, stream);
    std::memset(staging.data(), round, staging.size());
    testbed().StallStream(stream);
    MILLPOND_CUDA(MemcpyHtoDAsync, AddressOf(target.data()) + round, staging.data(), 1, stream);
    addresses.push_back(staging.data());
  }
  EXPECT_NE(addresses[0], addresses[1]);
  EXPECT_GE(pinned.statistics().host_waits, 1);
  EXPECT_EQ(pinned.statistics().stream_waits, 0);
  std::array<std::uint8_t, 3> copied{};
  MILLPOND_CUDA(MemcpyDtoHAsync, copied.data(), AddressOf(target.data()) + 1, 3, stream);
  testbed().Synchronize();
  EXPECT_THAT(copied, ElementsAre(1, 2, 3));
  EXPECT_THAT(
      [&] { Buffer(pinned, 5 * kMiB, stream); },
      ThrowsError(ErrorCode::kOutOfMemory, "Out of pinned host memory: requested 5.00 MiB"));
  EXPECT_EQ(statistics().live_bytes, 2 * kMiB);
}

TEST_F(SharingTest, LargePinnedBlockHasLowOverheadAndSeparateLimit) {
  Start({.capacity = kGiB});
  const std::size_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::size_t bytes = std::min(204 * kGiB / 10, host_bytes / 10 * 8);
  Pool pinned(Device(0), Memory::kPinnedHost);
  EXPECT_THAT([&] { Buffer(pinned, host_bytes / 2 + 1, Stream::Legacy()); },
              ThrowsError(ErrorCode::kOutOfMemory, "limit"));
  pinned.SetOptions(Options{.limit = bytes + 2 * kMiB});
  // Each new stream simulates a host access, which is not ordered after earlier work.
  for (int round = 0; round < 2; ++round) {
    CUstream stream = CreateUnattachedStream();
    const Buffer block(pinned, bytes, stream);
    machine().Launch(stream, {AddressOf(block.data()), bytes, /*writes=*/true});
    EXPECT_LT(usage().pinned_bytes, bytes + bytes / 100);
  }
  pinned.EmptyCache();
  EXPECT_EQ(usage().pinned_bytes, 0);
  EXPECT_EQ(usage().peak_held_bytes, 0);
}

TEST_F(SharingTest, DefaultStreamUseAlsoCoversCurrentDevice) {
  Start({.devices = 2});
  pool().EnablePeerAccess(Device(1));
  Pool pinned(Device(0), Memory::kPinnedHost, {.limit = 2 * kMiB});
  UpdateOptions("limit=2MiB");
  const internal::Context peer(1);
  for (Pool* tested_pool : {&pinned, &pool()}) {
    for (int round = 0; round < 2; ++round) {
      CUstream writer = CreateUnattachedStream();
      const Buffer block(*tested_pool, 2 * kMiB, writer);
      machine().Launch(writer, {AddressOf(block.data()), kMiB, /*writes=*/true});
      MILLPOND_CUDA(StreamSynchronize, writer);
      const internal::ContextScope scope(peer);
      tested_pool->RecordUse(block.data(), Stream::Legacy());
      machine().Launch(nullptr, {AddressOf(block.data()), kMiB});
    }
  }
  const internal::ContextScope scope(peer);
  pool().EmptyCache();
  for (int round = 0; round < 2; ++round) {
    const Buffer block(pinned, 2 * kMiB, Stream::Legacy());
    EXPECT_EQ(Driver().StreamQuery(nullptr), CUDA_SUCCESS);
    machine().Launch(nullptr, {AddressOf(block.data()), kMiB});
  }
}

TEST_F(SharingTest, PinnedCacheStaysBoundedWithIncreasingSizes) {
  Start({});
  Pool pinned(Device(0), Memory::kPinnedHost);
  for (std::size_t mib = 2; mib <= 200; mib += 2)
    const Buffer block(pinned, mib * kMiB, Stream::Legacy());
  EXPECT_LE(pinned.statistics().peak_held_bytes, 700 * kMiB);
}

TEST_F(AnyDeviceSharingTest, ImportMapsExportedBytesAndRejectsInvalidTickets) {
  const Block before = AllocateBlock(3 * kMiB, nullptr);
  void* pointer = pool().Allocate(100 * kMiB, nullptr);
  MILLPOND_CUDA(MemsetD8Async, AddressOf(pointer) + 100 * kMiB - 1, 42, 1, nullptr);
  const std::string ticket = pool().Export(pointer);
  MILLPOND_CUDA(CtxSynchronize);
  {
    const std::shared_ptr<void> imported = pool().Import(ticket);
    unsigned char last = 0;
    MILLPOND_CUDA(MemcpyDtoHAsync, &last, AddressOf(imported.get()) + 100 * kMiB - 1, 1, nullptr);
    EXPECT_EQ(last, 42);
  }
  pool().Free(pointer, nullptr);
  EXPECT_THAT([&] { pool().Import(ticket); },
              ThrowsError(ErrorCode::kInvalidArgument, "has been freed"));
  EXPECT_THAT([&] { pool().Import("mp2:0:1:1:1"); },
              ThrowsError(ErrorCode::kInvalidArgument, "stay alive"));
  EXPECT_THAT([&] { pool().Import("hello"); },
              ThrowsError(ErrorCode::kInvalidArgument, "not a ticket"));
  FreeBlock(before, nullptr);
}

TEST_F(SharingTest, ImportsFromOnePageShareItsMapping) {
  Start({});
  std::vector<std::string> tickets;
  for (int i = 0; i < 100; ++i) {
    void* pointer = pool().Allocate(4 * kKiB, nullptr);
    machine().WriteByte(AddressOf(pointer), i);
    tickets.push_back(pool().Export(pointer));
  }
  const std::shared_ptr<void> first = pool().Import(tickets.front());
  const emulator::Counts before = counts();
  for (int i = 0; i < 100; ++i)
    EXPECT_EQ(machine().ReadByte(AddressOf(pool().ImportUnsynchronized(tickets[i]).get())), i);
  EXPECT_EQ(counts().memory_calls, before.memory_calls);
  EXPECT_EQ(counts().host_syncs, before.host_syncs);
  pool().Import(tickets.back());
  EXPECT_EQ(counts().host_syncs, before.host_syncs + 1);
}

TEST_F(SharingTest, ImportDoesNotReuseMappingOfReleasedPage) {
  Start({});
  void* pointer = pool().Allocate(kKiB, nullptr);
  machine().WriteByte(AddressOf(pointer), 1);
  const std::shared_ptr<void> stale = pool().Import(pool().Export(pointer));
  pool().Free(pointer, nullptr);
  pool().EmptyCache();
  pointer = pool().Allocate(kKiB, nullptr);
  machine().WriteByte(AddressOf(pointer), 2);
  EXPECT_EQ(machine().ReadByte(AddressOf(pool().Import(pool().Export(pointer)).get())), 2);
}

TEST_F(AnyDeviceSharingTest, ImportRejectsTicketOfFreedBlockWhoseAddressIsReused) {
  CUstream stream = CreateAttachedStream();
  void* pointer = pool().Allocate(4 * kMiB, stream);
  const std::string stale_ticket = pool().Export(pointer);
  EXPECT_EQ(pool().Export(pointer), stale_ticket);
  pool().Free(pointer, stream);
  ASSERT_EQ(pool().Allocate(4 * kMiB, stream), pointer);
  const auto import_stale_ticket = [&] { pool().Import(stale_ticket); };
  EXPECT_THAT(import_stale_ticket, ThrowsError(ErrorCode::kInvalidArgument, "has been freed"));
  EXPECT_NE(pool().Import(pool().Export(pointer)), nullptr);
  EXPECT_THAT(import_stale_ticket, ThrowsError(ErrorCode::kInvalidArgument, "has been freed"));
  pool().Free(pointer, stream);
}

TEST_F(AnyDeviceSharingTest, ImportRejectsTicketOfDestroyedPool) {
  void* pointer = pool().Allocate(kMiB, nullptr);
  std::string ticket;
  std::shared_ptr<void> imported;  // Keeps the destroyed pool's internal state alive.
  {
    Pool exporter(Device(0));
    imported = exporter.Import(pool().Export(pointer));
    ticket = exporter.Export(exporter.Allocate(4 * kMiB, nullptr));
  }
  EXPECT_THAT([&] { pool().Import(ticket); },
              ThrowsError(ErrorCode::kInvalidArgument, "pool has been destroyed"));
  imported.reset();
  pool().Free(pointer, nullptr);
}

}  // namespace
}  // namespace millpond::test
