// The steps of a random program that use tags, Suspend and Resume.
#include "tests/support/random_program.h"

namespace millpond::test {
namespace {

constexpr std::array kTags = {"", "first", "second"};

}  // namespace

void RandomProgram::SelectRandomTag() {
  tag_ = kTags.at(GetRandomBelow(kTags.size()));
  tag_scope_ = pool().TagAllocations(tag_);
}

void RandomProgram::SuspendAndResume() {
  SuspendOptions options;
  for (const char* tag : kTags) {
    pool().TagAllocations(tag).Reset();
    options.actions[tag] = static_cast<SuspendAction>(GetRandomBelow(3));
  }
  // The race detector rejects the unmapping of a block that it considers allocated.
  for (const Allocation& allocation : allocations_) testbed().EndBlock(allocation.block);
  const std::size_t held_bytes = pool().statistics().held_bytes;
  const SuspendResult result = pool().Suspend(options);
  EXPECT_EQ(held_bytes - result.released_bytes, pool().statistics().held_bytes);
  if (!UsesRealGpu()) {
    EXPECT_EQ(emulator::Load().ReadUsage(0).held_bytes, pool().statistics().held_bytes);
  }
  std::erase_if(allocations_, [&](const Allocation& allocation) {
    if (allocation.kind != Kind::kStreamOrdered || GetRandomBelow(8) > 0) return false;
    pool().Free(allocation.block.pointer, allocation.stream);
    return true;
  });
  pool().Trim();
  VerifySnapshot();

  // The pool may have been above a lowered limit.
  pool().UpdateOptions("limit=" + std::to_string(fixture_.limit_bytes_));
  pool().Resume({.tags = {{kTags.at(GetRandomBelow(kTags.size()))}}});
  pool().Resume({.retain_host_memory = GetRandomBelow(2) == 0});
  for (Allocation& allocation : std::exchange(allocations_, {})) {
    const Block& block = allocation.block;
    if (options.actions.at(allocation.tag) == SuspendAction::kDiscard) {
      const internal::ContextScope scope(allocation.kind == Kind::kOnPeer ? *peer_
                                                                          : testbed().context());
      TrackBlock(block.pointer, block.bytes, allocation.stream, allocation.kind);
      allocations_.back().tag = allocation.tag;
      allocations_.back().using_streams = allocation.using_streams;
      testbed().Synchronize();
      continue;
    }
    if (!UsesRealGpu()) emulator::Load().BeginBlock(AddressOf(block.pointer), block.bytes);
    allocations_.push_back(std::move(allocation));
  }
}

}  // namespace millpond::test
