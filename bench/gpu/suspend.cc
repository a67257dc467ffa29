// Times Suspend and Resume beside a plain pin-then-copy of the same bytes, and prints JSON.
// Usage: millpond_suspend [--emulated] [--scaling] SIZE...
//
// On a GPU every time is measured. With --emulated, copies move no bytes: `measured_ms` is the
// host's own work, and the link and the driver's memory calls are modelled from H100 measurements.
#include <chrono>
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "bench/testbed/testbed.h"
#include "millpond/millpond.h"

namespace millpond::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kLinkBytesPerMillisecond = 55e6;  // H100: 8 GiB in 155 ms.
constexpr std::size_t kTensorBytes = 128 * kMiB;
constexpr std::size_t kHostPageBytes = 4 * kKiB;

// In a virtual machine, the first use of a page of memory also faults in the hypervisor.
constexpr int kRepetitionCount = 3;

void KeepFastest(Json& fastest, const Json& result) {
  if (fastest.is_null() || result["measured_ms"] < fastest["measured_ms"]) fastest = result;
}

class SuspendBenchmark {
 public:
  explicit SuspendBenchmark(bool is_emulated)
      : is_emulated_(is_emulated),
        testbed_(is_emulated
                     ? Testbed::CreateEmulated(
                           {.capacity = 96 * kGiB, .checks = false, .copies_contents = false})
                     : Testbed::CreateReal()) {}

  Json TimeContents(std::size_t bytes) {
    Pool pool(Device(0), {.idle_seconds = 0});
    const std::vector<void*> blocks = AllocateBlocks(pool, bytes / kTensorBytes, kTensorBytes);
    Json result;
    for (int i = 0; i < kRepetitionCount; ++i) {
      KeepFastest(result["pin_then_copy"], TimePinThenCopy(blocks));
    }
    // Resume frees the host memory, so each of these is a first suspend.
    for (int i = 0; i < kRepetitionCount; ++i) {
      KeepFastest(result["first_suspend"], Time([&] { pool.Suspend(); }));
      KeepFastest(result["resume"], Time([&] { pool.Resume(); }));
    }
    const auto resume_and_retain = [&] { pool.Resume({.retain_host_memory = true}); };
    pool.Suspend();
    result["resume_and_pin"] = Time(resume_and_retain);
    for (int i = 0; i < kRepetitionCount; ++i) {
      KeepFastest(result["retained_suspend"], Time([&] { pool.Suspend(); }));
      KeepFastest(result["retained_resume"], Time(resume_and_retain));
    }
    return result;
  }

  // Needs no host memory, so it shows the cost of the pages alone at any size.
  Json TimeDiscard(std::size_t bytes) {
    Pool pool(Device(0), {.idle_seconds = 0});
    AllocateBlocks(pool, bytes / kTensorBytes, kTensorBytes);
    return TimeCycle(pool, {.default_action = SuspendAction::kDiscard});
  }

  // Free blocks separate the allocated ones, so that each needs its own copy.
  Json TimeSmallBlocks(std::size_t count) {
    Pool pool(Device(0), {.idle_seconds = 0});
    const std::vector<void*> blocks = AllocateBlocks(pool, 2 * count, kAlignment);
    for (std::size_t i = 0; i < blocks.size(); i += 2) pool.Free(blocks[i], nullptr);
    return TimeCycle(pool, {});
  }

 private:
  static std::vector<void*> AllocateBlocks(Pool& pool, std::size_t count, std::size_t bytes) {
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = pool.Allocate(bytes, nullptr);
    return blocks;
  }

  Json TimeCycle(Pool& pool, const SuspendOptions& options) {
    Json result = {{"suspend", Time([&] { pool.Suspend(options); })}};
    result["resume"] = Time([&] { pool.Resume(); });
    return result;
  }

  Json TimePinThenCopy(std::span<void* const> blocks) {
    const std::size_t bytes = blocks.size() * kTensorBytes;
    void* memory = nullptr;
    const auto copy_blocks = [&] {
      for (std::size_t i = 0; i < blocks.size(); ++i) {
        MILLPOND_CUDA(MemcpyDtoHAsync, static_cast<char*>(memory) + i * kTensorBytes,
                      AddressOf(blocks[i]), kTensorBytes, nullptr);
      }
      MILLPOND_CUDA(StreamSynchronize, nullptr);
    };
    Json result = Time([&] {
      MILLPOND_CUDA(MemHostAlloc, &memory, bytes, 0);
      // The driver commits every page that it pins, and the emulator does not.
      for (std::size_t offset = 0; is_emulated_ && offset < bytes; offset += kHostPageBytes) {
        static_cast<volatile char*>(memory)[offset] = 0;
      }
      copy_blocks();
    });
    result["copy_alone"] = Time(copy_blocks);
    MILLPOND_CUDA(MemFreeHost, memory);
    return result;
  }

  template <typename Operation>
  Json Time(const Operation& operation) {
    const emulator::Counts before = testbed_->ReadCounts().value_or(emulator::Counts{});
    const std::clock_t cpu_start = std::clock();
    const auto start = std::chrono::steady_clock::now();
    operation();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    Json result = {
        {"measured_ms", time.count()},
        {"cpu_ms", static_cast<double>(std::clock() - cpu_start) * 1000 / CLOCKS_PER_SEC}};
    if (const std::optional<emulator::Counts> after = testbed_->ReadCounts()) {
      result["modelled_link_ms"] =
          static_cast<double>(after->host_copy_bytes - before.host_copy_bytes) /
          kLinkBytesPerMillisecond;
      result["modelled_driver_ms"] =
          (after->modelled_microseconds - before.modelled_microseconds) / 1000;
      result["copies"] = after->host_copies - before.host_copies;
    }
    return result;
  }

  const bool is_emulated_;
  const std::unique_ptr<Testbed> testbed_;
};

Json RunSuspendBenchmark(std::vector<std::string> arguments) {
  SuspendBenchmark benchmark(/*is_emulated=*/std::erase(arguments, "--emulated") > 0);
  const bool measures_scaling = std::erase(arguments, "--scaling") > 0;
  Json table = {{"device", Testbed::GetDeviceName()}};
  for (const std::string& size : arguments) {
    table["keep"][size] = benchmark.TimeContents(ParseSize(size));
  }
  if (!measures_scaling) return table;
  for (const std::size_t gibibytes : {1, 8, 64, 80}) {
    if (gibibytes * kGiB > internal::Context::ReadMemory().free) break;
    table["discard"][absl::StrCat(gibibytes, "GiB")] = benchmark.TimeDiscard(gibibytes * kGiB);
  }
  for (const std::size_t count : {10'000, 100'000, 1'000'000}) {
    table["small_blocks"][absl::StrCat(count)] = benchmark.TimeSmallBlocks(count);
  }
  return table;
}

}  // namespace
}  // namespace millpond::bench

int main(int argc, char** argv) {
  try {
    std::cout << millpond::bench::RunSuspendBenchmark({argv + 1, argv + argc}).dump(1) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
