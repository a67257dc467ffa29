#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "allocator/policy/tuning.h"

namespace millpond::internal {

// A token bucket whose clock is the pool's allocation count, which keeps replays deterministic.
class TokenBucket {
 public:
  TokenBucket(double capacity, double allocations_per_token)
      : capacity_(capacity), tokens_per_allocation_(1 / allocations_per_token), tokens_(capacity) {}

  bool HasToken(std::uint64_t allocation_count);
  // A negative count spends tokens. The balance stays within plus and minus the capacity.
  void AddTokens(double count);

 private:
  double capacity_;
  double tokens_per_allocation_;
  double tokens_;
  std::uint64_t allocation_count_ = 0;
};

struct GrowthInputs {
  std::size_t request_bytes = 0;
  std::size_t peak_bytes = 0;  // Of allocated bytes, including this request.
  std::size_t reserved_bytes = 0;
  std::size_t available_bytes = 0;  // What the pool may still reserve.
  bool are_streams_competing = false;
  std::size_t free_block_count = 0;
  std::vector<std::size_t> free_run_sizes{};  // Of the runs of adjacent free blocks.
};

// Trades memory against time. A pool stays near its peak of allocated bytes by waiting for other
// streams and by remapping pages. Both are rate-limited, so on a device with free memory a job that
// keeps needing them grows instead.
class GrowthPolicy {
 public:
  // The reserved bytes up to which growth is preferred to a wait or a remap.
  static std::size_t GetTargetBytes(std::size_t peak_bytes, std::size_t capacity_bytes);
  static std::size_t GetPageSize(const GrowthInputs& inputs, std::size_t granularity);
  // Free pages of at least this size are released, to be replaced by smaller ones.
  static std::size_t GetOversizedPageSize(const GrowthInputs& inputs);
  // `has_remainder` means that the next block will start in the last `granularity` bytes.
  static std::vector<std::size_t> SplitIntoPages(std::size_t bytes, std::size_t page_size,
                                                 bool has_remainder, std::size_t granularity);

  // Call it once per growth, since it compares consecutive requests.
  std::size_t ChooseMinGrowthBytes(const GrowthInputs& inputs);

  bool CanWait(std::uint64_t allocation_count) { return waits_.HasToken(allocation_count); }
  bool CanRemap(std::uint64_t allocation_count) { return remaps_.HasToken(allocation_count); }
  // A wait behind a long queue loses more overlap between streams, so it costs more tokens.
  void RecordWaits(std::size_t wait_count, std::uint64_t incomplete_event_count);
  void RecordRemap(std::size_t page_count) { remaps_.AddTokens(-static_cast<double>(page_count)); }
  // A job whose peak is still rising has not yet created the alias mappings that it will need.
  void RecordGrowth(std::size_t page_count);

  bool TakeReplacementToken(std::uint64_t allocation_count);

 private:
  std::size_t previous_request_bytes_ = 0;
  TokenBucket replacements_{1, kAllocationsPerReplacement};
  TokenBucket waits_{kMaxWaitTokens, kAllocationsPerWaitToken};
  TokenBucket remaps_{kMaxRemapTokens, kAllocationsPerRemapToken};
};

}  // namespace millpond::internal
