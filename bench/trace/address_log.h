#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// Converts another allocator's log to a trace. The log identifies blocks by address and may start
// mid-run. Blocks allocated before it starts become the first rows, in address order.
class AddressLog {
 public:
  struct Block {
    std::uint64_t address = 0;
    std::size_t bytes = 0;
    std::uint64_t stream = 0;
    Label label;
  };

  void Alloc(const Block& block);
  void Free(const Block& block);
  void AddFailure(std::size_t bytes, std::uint64_t stream,
                  std::optional<std::size_t> device_free_bytes);
  void AddReservedBytes(std::size_t bytes);
  void SubtractReservedBytes(std::size_t bytes);

  // Describe the state after the last entry. `is_freed` marks a block whose free is deferred until
  // other streams finish using it.
  void AddFinalBlock(const Block& block, bool is_freed);
  void SetFinalReservedBytes(std::size_t bytes) { final_reserved_bytes_ = bytes; }
  // Adds one block for the part of `bytes` that the log does not free, and returns its size.
  std::size_t SetInitialAllocatedBytes(std::size_t bytes);

  void WriteTo(TraceBuilder& builder) &&;

 private:
  struct Entry {
    Block block;
    bool is_alloc = false;
  };
  // In both structs, rows and reserved bytes are relative to the start of the log.
  struct ReservedDelta {
    std::size_t row = 0;
    std::int64_t bytes = 0;
  };
  struct Failure {
    FailedRequest request;
    std::int64_t reserved_delta = 0;
    std::optional<std::size_t> device_free_bytes;
  };

  void AddEntry(const Block& block, bool is_alloc);
  void UpdateReservedBytes(std::size_t bytes, int sign);
  std::size_t GetReservedBytes(std::int64_t reserved_delta) const;
  void WriteMetadata(TraceMetadata& metadata) const;

  std::deque<Entry> entries_;
  std::vector<Block> preexisting_blocks_;
  // Maps each address seen to its block's stream, or to nullopt after the block is freed.
  absl::flat_hash_map<std::uint64_t, std::optional<std::uint64_t>> addresses_;
  std::vector<ReservedDelta> reserved_deltas_ = {{}};
  std::vector<Failure> failures_;
  std::size_t failure_count_ = 0;
  std::optional<std::size_t> final_reserved_bytes_;
  std::size_t missing_free_count_ = 0;
  std::size_t double_free_count_ = 0;
};

}  // namespace millpond::bench
