#include <algorithm>
#include <chrono>
#include <ctime>
#include <limits>
#include <span>
#include <thread>
#include <vector>

#include "bench/replay/replay.h"

namespace millpond::bench {
namespace {

constexpr int kMinPassCount = 7;
constexpr int kTailPassCount = 5;
constexpr double kMinTotalNanoseconds = 1e8;
// Reading the thread CPU clock is a system call, so a pass repeats a short trace.
constexpr std::size_t kMinCallsPerPass = 10'000;

double GetThreadCpuNanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e9 + static_cast<double>(now.tv_nsec);
}

void ReplayRows(std::span<const Row> rows, Allocator& allocator, std::span<const CUstream> streams,
                std::span<void*> pointers, std::atomic<std::uint64_t>& clock) {
  for (const Row& row : rows) {
    clock.store(clock.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (row.op == Op::kAlloc) {
      pointers[row.slot] = allocator.Allocate(row.bytes, streams[row.stream]);
    } else if (row.op == Op::kFree) {
      allocator.Free(pointers[row.slot], row.bytes, streams[row.stream]);
    } else if (row.op == Op::kUse) {
      allocator.RecordUse(pointers[row.slot], streams[row.stream]);
    }
  }
}

}  // namespace

Timing TimeWarmCalls(const Trace& trace, Setup setup) {
  // glibc's locks are cheaper in a single-threaded process, and a CUDA process is multithreaded.
  std::thread([] {}).join();
  setup.report_progress("timing");
  setup.emulation.checks = false;
  const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
  const std::vector<CUstream> streams = testbed->AddStreams(trace.stream_count);
  const std::unique_ptr<Allocator> allocator = MakeAllocator(setup.allocator, streams);
  std::vector<void*> pointers(trace.slot_count);

  const std::size_t call_count = 2 * std::ranges::count(trace.rows, Op::kAlloc, &Row::op);
  const std::size_t repeat_count = kMinCallsPerPass / call_count + 1;
  const auto time_pass = [&] {
    const double start = GetThreadCpuNanoseconds();
    for (std::size_t i = 0; i < repeat_count; ++i) {
      ReplayRows(trace.rows, *allocator, streams, pointers, testbed->clock());
      ReplayRows(trace.trailing_frees, *allocator, streams, pointers, testbed->clock());
    }
    return GetThreadCpuNanoseconds() - start;
  };
  time_pass();
  double min_nanoseconds = std::numeric_limits<double>::max();
  double total_nanoseconds = 0;
  for (int pass = 0; pass < kMinPassCount || total_nanoseconds < kMinTotalNanoseconds; ++pass) {
    const double elapsed = time_pass();
    min_nanoseconds = std::min(min_nanoseconds, elapsed);
    total_nanoseconds += elapsed;
  }
  Timing timing{min_nanoseconds / static_cast<double>(call_count * repeat_count),
                std::numeric_limits<double>::max()};

  std::vector<float> samples;
  for (int pass = 0; pass < kTailPassCount; ++pass) {
    samples.clear();
    for (std::size_t i = 0; i < repeat_count; ++i) {
      for (const std::vector<Row>* rows : {&trace.rows, &trace.trailing_frees}) {
        for (const Row& row : *rows) {
          const auto start = std::chrono::steady_clock::now();
          ReplayRows({&row, 1}, *allocator, streams, pointers, testbed->clock());
          const std::chrono::duration<float, std::nano> elapsed =
              std::chrono::steady_clock::now() - start;
          if (row.op == Op::kAlloc || row.op == Op::kFree) samples.push_back(elapsed.count());
        }
      }
    }
    const auto tail = samples.end() - 1 - std::ssize(samples) / 1000;
    std::ranges::nth_element(samples, tail);
    timing.p999_ns = std::min<double>(timing.p999_ns, *tail);
  }
  return timing;
}

}  // namespace millpond::bench
