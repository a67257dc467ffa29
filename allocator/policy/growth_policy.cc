#include "allocator/policy/growth_policy.h"

#include <algorithm>
#include <utility>

#include "allocator/base/arithmetic.h"
#include "allocator/heap/block.h"

namespace millpond::internal {
namespace {

std::size_t GetPageSizeForPeak(std::size_t peak_bytes) {
  return std::max(peak_bytes / kPagesPerPeak, kSmallJobPageBytes);
}

// Each free run can leave about one page's bytes in pages that its neighbors pin. Returns the
// largest page size for which those bytes stay within a share of the capacity.
std::size_t GetPageSizeForFragmentation(const GrowthInputs& inputs,
                                        std::size_t min_pinned_bytes = 0) {
  const std::size_t capacity = inputs.reserved_bytes + inputs.available_bytes;
  // A job that is far from filling the device can afford more.
  const double capacity_per_peak =
      static_cast<double>(capacity) / static_cast<double>(std::max(inputs.peak_bytes, kMiB));
  auto pinned_bytes = static_cast<std::size_t>(
      static_cast<double>(capacity) * std::min(capacity_per_peak / kPinnedBytesDivisor, 1.0));
  pinned_bytes = std::max(pinned_bytes, min_pinned_bytes);
  std::vector<std::size_t> run_sizes = inputs.free_run_sizes;
  std::ranges::sort(run_sizes);
  for (std::size_t i = 0; i < run_sizes.size(); ++i) {
    const std::size_t share = pinned_bytes / (run_sizes.size() - i);
    if (run_sizes[i] > share) return share;
    pinned_bytes -= run_sizes[i];
  }
  return kMaxPageBytes;
}

}  // namespace

bool TokenBucket::HasToken(std::uint64_t allocation_count) {
  const std::uint64_t elapsed =
      allocation_count - std::exchange(allocation_count_, allocation_count);
  AddTokens(tokens_per_allocation_ * static_cast<double>(elapsed));
  return tokens_ >= 1;
}

void TokenBucket::AddTokens(double count) {
  tokens_ = std::clamp(tokens_ + count, -capacity_, capacity_);
}

std::size_t GrowthPolicy::GetTargetBytes(std::size_t peak_bytes, std::size_t capacity_bytes) {
  const bool is_tight =
      capacity_bytes < kTightCapacityFactor * std::max(peak_bytes, kMinTightPeakBytes);
  return peak_bytes + (is_tight ? peak_bytes / kTightSlackDivisor + kTightSlackBytes
                                : peak_bytes / kSlackDivisor + kSlackBytes);
}

std::size_t GrowthPolicy::GetPageSize(const GrowthInputs& inputs, std::size_t granularity) {
  const std::size_t available = inputs.available_bytes;
  const std::size_t capacity = inputs.reserved_bytes + available;
  std::size_t size =
      std::min({std::clamp(inputs.request_bytes / kPagesPerRequest, capacity / kMaxPagesPerCapacity,
                           capacity / kMinPagesPerCapacity),
                GetPageSizeForPeak(inputs.peak_bytes), kMaxPageBytes,
                available / (capacity / (available + 1) * kLowMemoryPageFactor + 1)});
  if (inputs.are_streams_competing) size -= size / kCompetitionPageReductionDivisor;
  size = std::min(size, GetPageSizeForFragmentation(inputs));
  return std::max(RoundDown(size, granularity), granularity);
}

std::size_t GrowthPolicy::GetOversizedPageSize(const GrowthInputs& inputs) {
  const std::size_t slack_bytes =
      SaturatingSubtract(inputs.reserved_bytes + inputs.available_bytes, inputs.peak_bytes);
  return kOversizedPageFactor *
         std::max(GetPageSizeForFragmentation(inputs, slack_bytes / kPinnedSlackDivisor),
                  kMinPageBytes);
}

std::size_t GrowthPolicy::ChooseMinGrowthBytes(const GrowthInputs& inputs) {
  const bool is_repeated =
      std::exchange(previous_request_bytes_, inputs.request_bytes) == inputs.request_bytes;
  const bool shares_pages = is_repeated && inputs.request_bytes < kMinRequestWithOwnPages;
  return std::min(std::max(shares_pages ? kMinGrowthBytes : 0,
                           inputs.free_block_count * kGrowthBytesPerFreeBlock),
                  inputs.available_bytes / kGrowthsPerAvailableBytes);
}

std::vector<std::size_t> GrowthPolicy::SplitIntoPages(std::size_t bytes, std::size_t page_size,
                                                      bool has_remainder, std::size_t granularity) {
  // The next block then pins only this boundary page, and not the last large page of this one.
  const bool has_boundary_page =
      has_remainder &&
      std::min(bytes, page_size) >= std::max(kMinBytesBeforeBoundaryPage, 2 * granularity);
  if (has_boundary_page) bytes -= granularity;
  std::vector<std::size_t> sizes;
  for (std::size_t count = RoundUp(bytes, page_size) / page_size; count > 0; --count) {
    bytes -= sizes.emplace_back(RoundUp(bytes / count, granularity));
  }
  if (has_boundary_page) sizes.push_back(granularity);
  return sizes;
}

void GrowthPolicy::RecordWaits(std::size_t wait_count, std::uint64_t incomplete_event_count) {
  const double tokens_per_wait =
      std::max(static_cast<double>(incomplete_event_count) / kIncompleteEventsPerWaitToken, 1.0);
  waits_.AddTokens(-static_cast<double>(wait_count) * tokens_per_wait);
}

bool GrowthPolicy::TakeReplacementToken(std::uint64_t allocation_count) {
  if (!replacements_.HasToken(allocation_count)) return false;
  replacements_.AddTokens(-1);
  return true;
}

void GrowthPolicy::RecordGrowth(std::size_t page_count) {
  remaps_.AddTokens(kRemapTokensPerNewPage * static_cast<double>(page_count));
}

}  // namespace millpond::internal
