#include "bench/trace/address_log.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxStoredFailures = 100'000;

void ValidateSize(std::size_t bytes) {
  if (bytes <= kLargestRequest) return;
  ThrowInvalidArgument(
      absl::StrFormat("bytes=%d exceeds the maximum of %s", bytes, FormatSize(kLargestRequest)));
}

}  // namespace

void AddressLog::AddEntry(const Block& block, bool is_alloc) {
  if (entries_.size() == kMaxRowCount)
    ThrowInvalidArgument(absl::StrFormat("a trace has at most %d rows", kMaxRowCount));
  entries_.push_back({block, is_alloc});
}

void AddressLog::Alloc(const Block& block) {
  ValidateSize(block.bytes);
  std::optional<std::uint64_t>& allocation_stream = addresses_[block.address];
  if (allocation_stream) {
    ++missing_free_count_;
    AddEntry({.address = block.address, .stream = *allocation_stream}, /*is_alloc=*/false);
  }
  allocation_stream = block.stream;
  AddEntry(block, /*is_alloc=*/true);
}

void AddressLog::Free(const Block& block) {
  const auto [found, is_new] = addresses_.try_emplace(block.address);
  if (is_new) {
    ValidateSize(block.bytes);
    preexisting_blocks_.push_back(block);
  } else if (!found->second) {
    ++double_free_count_;
    return;
  }
  found->second.reset();
  AddEntry(block, /*is_alloc=*/false);
}

void AddressLog::AddFailure(std::size_t bytes, std::uint64_t stream,
                            std::optional<std::size_t> device_free_bytes) {
  ValidateSize(device_free_bytes.value_or(0));
  // A retry loop can fail indefinitely, so only the first failures and the last one are stored.
  if (++failure_count_ > kMaxStoredFailures) failures_.pop_back();
  failures_.push_back(
      {{entries_.size(), bytes, stream}, reserved_deltas_.back().bytes, device_free_bytes});
}

void AddressLog::AddReservedBytes(std::size_t bytes) { UpdateReservedBytes(bytes, +1); }
void AddressLog::SubtractReservedBytes(std::size_t bytes) { UpdateReservedBytes(bytes, -1); }

void AddressLog::UpdateReservedBytes(std::size_t bytes, int sign) {
  ValidateSize(bytes);
  const std::int64_t reserved_delta =
      reserved_deltas_.back().bytes + sign * static_cast<std::int64_t>(bytes);
  ValidateSize(std::abs(reserved_delta));
  reserved_deltas_.push_back({entries_.size(), reserved_delta});
}

void AddressLog::AddFinalBlock(const Block& block, bool is_freed) {
  const auto [found, is_new] = addresses_.try_emplace(block.address, block.stream);
  if (is_new) {
    preexisting_blocks_.push_back(block);
  } else if (!found->second && !is_freed) {
    Alloc(block);  // The log ended before this allocation.
  }
}

std::size_t AddressLog::SetInitialAllocatedBytes(std::size_t bytes) {
  for (const Block& block : preexisting_blocks_) bytes -= std::min(bytes, block.bytes);
  if (bytes > 0) AddFinalBlock({.address = 0, .bytes = bytes}, /*is_freed=*/false);
  return bytes;
}

std::size_t AddressLog::GetReservedBytes(std::int64_t reserved_delta) const {
  const auto initial_bytes =
      static_cast<std::int64_t>(*final_reserved_bytes_) - reserved_deltas_.back().bytes;
  return std::max<std::int64_t>(initial_bytes + reserved_delta, 0);
}

void AddressLog::WriteMetadata(TraceMetadata& metadata) const {
  metadata.prefix_row_count = preexisting_blocks_.size();
  for (const Failure& failure : failures_) {
    FailedRequest& request = metadata.failures.emplace_back(failure.request);
    request.row += preexisting_blocks_.size();
    if (final_reserved_bytes_ && failure.device_free_bytes) {
      request.capacity = GetReservedBytes(failure.reserved_delta) + *failure.device_free_bytes;
    }
  }
  if (!final_reserved_bytes_) return;
  for (const ReservedDelta& reserved_delta : reserved_deltas_) {
    const std::size_t row =
        metadata.reserved_samples.empty() ? 0 : reserved_delta.row + preexisting_blocks_.size();
    metadata.reserved_samples.push_back({row, GetReservedBytes(reserved_delta.bytes)});
    metadata.peak_held_bytes =
        std::max(metadata.peak_held_bytes, metadata.reserved_samples.back().bytes);
  }
}

void AddressLog::WriteTo(TraceBuilder& builder) && {
  std::ranges::sort(preexisting_blocks_, {}, &Block::address);
  for (const Block& block : preexisting_blocks_) {
    builder.Alloc(block.address, block.bytes, block.stream, block.label);
  }
  for (; !entries_.empty(); entries_.pop_front()) {
    const auto& [block, is_alloc] = entries_.front();
    if (is_alloc) {
      builder.Alloc(block.address, block.bytes, block.stream, block.label);
    } else {
      builder.Free(block.address, block.stream);
    }
  }
  WriteMetadata(builder.metadata());

  if (missing_free_count_ > 0) {
    builder.Warn(absl::StrFormat(
        "blocks with a missing free are freed when their address is next allocated (%d)",
        missing_free_count_));
  }
  if (double_free_count_ > 0) {
    builder.Warn(absl::StrFormat("frees of memory that is already free are ignored (%d)",
                                 double_free_count_));
  }
  if (!failures_.empty()) {
    builder.Warn(FormatFailureWarning(failure_count_, failures_.back().request));
  }
}

}  // namespace millpond::bench
