// Every constant of the memory policy, with its basis.
//
// "Searched" marks a value from a parameter search over 17 recorded traces and the generated loads
// of seeds below 1,000, under the H100 prices. It weighed the smallest device first, then driver
// time and wasted memory. "Chosen" marks a value that follows from the stated reason.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "millpond/size.h"

namespace millpond::internal {

// Target size: the peak of allocated bytes plus this slack. Searched. A pool that nearly fills its
// capacity gets more, because its smaller pages make each remap take more driver calls.
inline constexpr std::size_t kSlackDivisor = 128;
inline constexpr std::size_t kSlackBytes = 24 * kMiB;
inline constexpr std::size_t kTightCapacityFactor = 3;
inline constexpr std::size_t kMinTightPeakBytes = 2 * kGiB;
inline constexpr std::size_t kTightSlackDivisor = 64;
inline constexpr std::size_t kTightSlackBytes = 48 * kMiB;

// Page size. Driver time is proportional to the page count, and waste to the page size. Searched.
inline constexpr std::size_t kPagesPerRequest = 8;
inline constexpr std::size_t kMinPagesPerCapacity = 704;
inline constexpr std::size_t kMaxPagesPerCapacity = 1000;
// Measured on an H100: creating a larger handle costs up to 100 times as much.
inline constexpr std::size_t kMaxPageBytes = 128 * kMiB;
// A job much smaller than the device gets smaller pages.
inline constexpr std::size_t kPagesPerPeak = 256;
inline constexpr std::size_t kSmallJobPageBytes = 16 * kMiB;
// In the last tenth of the capacity, a page shrinks with the square of the available bytes.
inline constexpr std::size_t kLowMemoryPageFactor = 6;
// Competing streams leave more free blocks, each of which wastes the ends of two pages.
inline constexpr std::size_t kCompetitionPageReductionDivisor = 3;

// Pages shrink until the ends of the free runs could pin at most this fraction of a full device,
// and a free page that is several times too large is replaced. Searched.
inline constexpr double kPinnedBytesDivisor = 100;
inline constexpr std::size_t kOversizedPageFactor = 4;
// Existing pages may also pin this fraction of the capacity above the peak. Searched.
inline constexpr std::size_t kPinnedSlackDivisor = 4;
// A replacement queries every stream, so it is rare and takes this fraction of the pool. Chosen.
inline constexpr double kAllocationsPerReplacement = 32;
inline constexpr std::size_t kReplacedBytesDivisor = 64;

// A block goes to the end of a free block if its predecessor is this many times larger, or if that
// is larger at all and the free block could hold this many. Searched: lower ratios break up the
// stack order of a training step.
inline constexpr std::size_t kSeparatedSizeRatio = 4;
inline constexpr std::size_t kSpaciousBlockRatio = 48;

// New pages end where the request ends, so that freeing it makes them all free. Only consecutive
// requests of one size below this share the pages of a larger growth. Searched: sharing among all
// such requests saves a tenth of the driver time, and triples the loads that need 10% more memory.
inline constexpr std::size_t kMinRequestWithOwnPages = 8 * kMiB;
inline constexpr std::size_t kMinGrowthBytes = 16 * kMiB;
inline constexpr std::size_t kMinBytesBeforeBoundaryPage = 12 * kMiB;
inline constexpr std::size_t kGrowthsPerAvailableBytes = 16;
inline constexpr std::size_t kSmallCategoryGrowthDivisor = 16;
// A miss lists every free block, so misses must become rarer as those increase. Chosen.
inline constexpr std::size_t kGrowthBytesPerFreeBlock = 16 * kKiB;

// Token buckets for cross-stream waits and page remaps, while the pool could grow instead.
// Searched.
inline constexpr double kMaxWaitTokens = 192;
inline constexpr double kAllocationsPerWaitToken = 256;
inline constexpr double kIncompleteEventsPerWaitToken = 32;
inline constexpr double kMaxRemapTokens = 16384;
inline constexpr double kAllocationsPerRemapToken = 12;
inline constexpr double kRemapTokensPerNewPage = 4;

// Large requests also use the small category once it exceeds this fraction of the pool. Chosen:
// below it, separating the categories is worth more than the memory.
inline constexpr std::size_t kSmallCategorySharingDivisor = 4;

// Streams count as competing for this many large frees after a miss. Chosen to span several steps.
inline constexpr std::uint32_t kCompetitionFreeCount = 8192;
// A free block below this fraction of the pool is not worth a wait, so it gets no event. Chosen.
inline constexpr std::size_t kEventAtFreeDivisor = 1024;

// Bounds the free blocks smaller than a page that one step lists or moves under the cache's lock,
// in all and per free list. Chosen to keep that step well under 1 ms.
inline constexpr std::size_t kMaxListedBlockCount = 1024;
inline constexpr std::size_t kMinListedBlocksPerList = 64;
inline constexpr std::size_t kMaxScannedRecordCount = 16384;  // The same for a sequential scan.
// Between such steps. Longer than a waiter of the spin lock sleeps.
inline constexpr std::chrono::microseconds kLockHandoffDuration{100};

// Hits between queries of pending blocks. The interval doubles while nothing more is freed, so a
// block that a graph retains costs almost nothing. Chosen.
inline constexpr std::uint32_t kMinCollectInterval = 8;
inline constexpr std::uint32_t kMaxCollectInterval = 1 << 16;

// Without virtual memory, a request below the fraction does not split an entirely free segment of
// this size, which it would pin. Chosen.
inline constexpr std::size_t kMinProtectedSegmentBytes = 64 * kMiB;
inline constexpr std::size_t kSegmentSplitDivisor = 8;

// Alias mappings cost address space and page table entries only. Chosen, to bound those.
inline constexpr std::size_t kAliasBytesPerReservedByte = 16;
inline constexpr std::size_t kMaxCachedAliasSizeCount = 1024;
inline constexpr std::size_t kMaxEvictionCandidateCount = 16;
inline constexpr std::size_t kMaxCachedRangesPerSize = 8;
// A search costs less than mapping one page. Chosen.
inline constexpr std::size_t kMaxSearchedAliasPageCount = 2048;
// A mapping selects among this multiple of its size in the pages of lowest wait cost. Chosen.
inline constexpr std::size_t kAliasCandidateFactor = 4;

// Address ranges, relative to the device's memory. Releases leave gaps between allocated blocks,
// so a range must be larger than the bytes that it holds. Chosen.
inline constexpr std::size_t kLargeRangeMultiplier = 2;
inline constexpr std::size_t kSmallRangeDivisor = 4;

// The default headroom. Chosen to fit the handles and kernels that libraries load on first use.
inline constexpr std::size_t kHeadroomDivisor = 64;
inline constexpr std::size_t kMaxHeadroomBytes = kGiB;

// Pinned memory is lost to the rest of the machine, so beyond twice the peak plus this much, a pool
// releases and waits before it grows. Chosen.
inline constexpr std::size_t kPinnedSlackBytes = 256 * kMiB;

// The part of `preallocate` that serves small blocks. Chosen.
inline constexpr std::size_t kSmallPreallocationDivisor = 64;
inline constexpr std::size_t kMaxSmallPreallocationBytes = 64 * kMiB;
// Shrinking to a lowered limit lists every free block, so it runs once per this many allocated
// blocks, in calls. Chosen to keep its amortized cost constant.
inline constexpr std::size_t kBlocksPerShrinkCall = 64;

// Context-wide waits that bound the memory of streams that cannot record events. Chosen.
inline constexpr std::size_t kMinSweepCount = 64;  // Each stream's state takes 16 KiB.
inline constexpr std::size_t kMinUnreachableBytesForSync = 64 * kMiB;
inline constexpr std::uint64_t kMissesPerContextSync = 1024;  // Before CUDA 12.5.

// Cache decay. Chosen: with idle_seconds=20 they give 5 s on a nearly full device, and recognize
// peaks that recur within about 10 minutes.
inline constexpr std::size_t kNearlyFullDivisor = 16;
inline constexpr double kNearlyFullWindowDivisor = 4;
inline constexpr double kMaxRecurrencePerIdlePeriod = 32;
inline constexpr double kWindowPerRecurrence = 2;
inline constexpr std::size_t kDecayToleranceDivisor = 16;
inline constexpr std::size_t kMinDecayToleranceBytes = 64 * kMiB;
inline constexpr double kMinReleaseRetrySeconds = 0.1;
inline constexpr double kMaxReleaseRetrySeconds = 30;
// Chosen so that a job which allocates every 50 ms records a requested event in time.
inline constexpr std::chrono::milliseconds kBackgroundReleaseTimeout{75};
inline constexpr std::chrono::milliseconds kBackgroundPollInterval{3};

// Suspend. Chosen: a copy of one staging buffer takes 40 us on the H100's link, against about 10 us
// for its synchronization, and one chunk holds the buffers of 16 threads.
inline constexpr std::size_t kStagingBytes = 2 * kMiB;
inline constexpr std::size_t kHostChunkBytes = 32 * kMiB;
inline constexpr std::size_t kHostHeadroomBytes = 256 * kMiB;  // Left for the rest of the process.

// Host overflow. Creating such a page costs 200 ms per GiB on the H100, so small pages add little,
// and free ones are kept for a peak that continues. The delay is chosen.
inline constexpr std::size_t kOverflowPageBytes = 8 * kMiB;
inline constexpr double kOverflowIdleSeconds = 1;

// A third process may allocate what another has released, so one request is not always enough.
inline constexpr int kMaxPeerAttemptCount = 8;

}  // namespace millpond::internal
