// Several frameworks on one pool, including those that allocate without a stream.
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using AnyDeviceClientsTest = AnyDevice;
using ClientsTest = Emulated;

using ::testing::FieldsAre;

TEST_F(AnyDeviceClientsTest, ClientsShareOneLimitAndUsageIsAttributed) {
  UpdateOptions("limit=1GiB");
  const Client first("first");
  const Client second("second");
  CUstream stream = CreateAttachedStream();
  for (int round = 0; round < 2; ++round) {
    pool().Free(pool().Allocate(700 * kMiB, stream, first), stream);
    pool().FreeAfterDevice(pool().AllocateForAnyStream(800 * kMiB, second));
  }
  void* allocated = pool().Allocate(100, stream, Client("first"));
  pool().Free(pool().Allocate(100, stream), stream);
  EXPECT_THAT(pool().clients(), ElementsAre(FieldsAre(first, 100, 700 * kMiB, 3),
                                            FieldsAre(second, 0, 800 * kMiB, 2)));
  EXPECT_EQ(pool().Find(allocated).value().client.name(), "first");
  pool().ResetPeaks();
  EXPECT_EQ(pool().clients()[0].peak_live_bytes, 100);
  EXPECT_THAT([] { Client(""); },
              ThrowsError(ErrorCode::kInvalidArgument, "name must not be empty"));
}

TEST_F(AnyDeviceClientsTest, AnyStreamBlocksAreRaceFreeAndReused) {
  const std::array streams = {CreateUnattachedStream(), CreateUnattachedStream(),
                              CreateAttachedStream()};
  for (int i = 0; i < 60; ++i) {
    const std::size_t bytes = (100 + i) * kMiB;
    const Block block{pool().AllocateForAnyStream(bytes), bytes};
    testbed().BeginBlock(block.pointer, bytes, streams.at(i % 3));
    testbed().EndBlock(block);
    pool().FreeAfterDevice(block.pointer);
    FreeBlock(AllocateBlock(5 * kMiB, streams.at((i + 1) % 3)), streams.at((i + 1) % 3));
  }
  EXPECT_LT(statistics().peak_held_bytes, 256 * kMiB);
}

TEST_F(ClientsTest, FreeAfterDeviceUsesBoundedEventsWhenDeviceLags) {
  Start({.lag = 1'000'000});
  CUstream stream = CreateUnattachedStream();
  std::vector<Block> blocks(200);
  for (Block& block : blocks)
    block = testbed().BeginBlock(pool().AllocateForAnyStream(2 * kMiB), 2 * kMiB, stream);
  for (const Block& block : blocks) {
    testbed().ReadBlock(block, stream);
    testbed().EndBlock(block);
    pool().FreeAfterDevice(block.pointer);
  }
  EXPECT_LT(usage().events, 100);
  EXPECT_EQ(pool().Trim(), 0);
  testbed().Synchronize();
  pool().Trim();
  EXPECT_EQ(statistics().held_bytes, 0);
}

TEST_F(ClientsTest, BufferWithRejectedStreamIsFreedAndReusedWithoutRace) {
  Start({.lag = 1'000'000}, {.limit = 64 * kMiB});
  CUstream stream = CreateUnattachedStream();
  {
    const Buffer buffer(pool(), 64 * kMiB, stream);
    testbed().EndBlock(testbed().BeginBlock(buffer.data(), buffer.size(), stream));
    machine().FailCall(1, CUDA_ERROR_INVALID_HANDLE, false);
  }
  EXPECT_EQ(statistics().live_bytes, 0);
  CUstream other = CreateUnattachedStream();
  FreeBlock(AllocateBlock(64 * kMiB, other), other);
}

TEST_F(ClientsTest, PrepareForResetKeepsMappedBlocksAndFreesSegments) {
  using enum emulator::VirtualMemory;
  for (const auto memory : {kSupported, kUnsupported}) {
    Start({.virtual_memory = memory});
    CUstream stream = CreateUnattachedStream();
    FreeBlock(AllocateBlock(kGiB, stream), stream);
    void* allocated = pool().Allocate(kKiB, stream);
    pool().PrepareForReset();
    EXPECT_EQ(pool().Find(allocated).has_value(), memory == kSupported);
    EXPECT_EQ(usage().held_bytes, memory == kSupported ? 2 * kMiB : 0);
    EXPECT_EQ(usage().events, 0);
    FreeBlock(AllocateBlock(kGiB, stream), stream);
  }
}

}  // namespace
}  // namespace millpond::test
