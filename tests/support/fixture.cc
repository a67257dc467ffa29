#include "tests/support/fixture.h"

#include <stdexcept>

namespace millpond::test {

void Fixture::Start(const emulator::Config& config, const Options& options) {
  Stop();
  testbed_ = UsesRealGpu() ? bench::Testbed::CreateReal() : bench::Testbed::CreateEmulated(config);
  pool_.emplace(Device(0), options);
}

void Fixture::Stop() {
  if (testbed_ == nullptr) return;
  // The pool's destructor releases the blocks that the test left allocated.
  if (pool_ && !UsesRealGpu()) {
    for (const BlockInfo& block : pool_->snapshot().blocks) {
      if (block.state == BlockState::kLive && block.location != BlockLocation::kSuspended)
        emulator::Load().EndBlock(block.address, block.requested);
    }
  }
  attachments_.clear();
  pool_.reset();
  EXPECT_THAT(testbed_->TakeViolations().examples, IsEmpty());
  testbed_.reset();
  if (UsesRealGpu()) return;
  const emulator::Usage usage = emulator::Load().ReadUsage(0);
  EXPECT_EQ(usage.held_bytes, 0);
  EXPECT_EQ(usage.reserved_bytes, 0);
  EXPECT_EQ(usage.events, 0);
}

CUstream Fixture::CreateAttachedStream() {
  CUstream stream = CreateUnattachedStream();
  attachments_.push_back(pool().Attach(stream));
  return stream;
}

Block Fixture::AllocateBlock(std::size_t bytes, CUstream stream) {
  return testbed_->BeginBlock(pool().Allocate(bytes, stream), bytes, stream);
}

void Fixture::FreeBlock(const Block& block, CUstream stream) {
  testbed_->ReadBlock(block, stream);
  testbed_->EndBlock(block);
  pool().Free(block.pointer, stream);
}

void Fixture::UseOnStream(const Block& block, CUstream using_stream, CUstream writing_stream) {
  testbed_->OrderStreams(writing_stream, using_stream);
  pool().RecordUse(block.pointer, using_stream);
  testbed_->ReadBlock(block, using_stream);
}

std::vector<Block> Fixture::FragmentPool(int count, std::size_t bytes, CUstream stream) {
  std::vector<Block> allocated;
  std::vector<Block> freed;
  for (int i = 0; i < 2 * count; ++i)
    (i % 2 == 0 ? allocated : freed).push_back(AllocateBlock(bytes, stream));
  for (const Block& block : freed) FreeBlock(block, stream);
  return allocated;
}

std::size_t Fixture::WaitForGraphRelease() {
  for (int attempt = 0; attempt < 300; ++attempt) {
    testbed_->Synchronize();
    pool().EmptyCache();
    if (statistics().pending_bytes == 0) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  pool().EmptyCache();
  return statistics().held_bytes;
}

OutOfMemory Fixture::ExpectOutOfMemory(std::size_t bytes, CUstream stream) {
  try {
    pool().Free(pool().Allocate(bytes, stream), stream);
  } catch (const OutOfMemory& error) {
    return error;
  }
  throw std::logic_error("Expected OutOfMemory, but the allocation succeeded.");
}

}  // namespace millpond::test
