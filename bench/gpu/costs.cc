// Prints the mean duration of driver calls in microseconds, as JSON, on an idle and a busy device.
// The busy device runs a 50 ms kernel, so a duration near 50 ms means that the call synchronizes.
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "bench/gpu/mapping.h"
#include "bench/testbed/testbed.h"

namespace millpond::bench {
namespace {

using Json = nlohmann::ordered_json;

class Stopwatch {
 public:
  Stopwatch(Testbed& testbed, bool is_busy)
      : testbed_(testbed), stream_(is_busy ? testbed.AddStream() : nullptr) {}

  template <typename Call>
  double MeasureMean(std::size_t count, const Call& call) {
    testbed_.Synchronize();
    if (stream_ != nullptr) testbed_.StallStream(stream_);
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < count; ++i) call(i);
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    return elapsed.count() / static_cast<double>(count);
  }

 private:
  Testbed& testbed_;
  CUstream stream_;
};

Json TimePages(Stopwatch& stopwatch, std::size_t size, std::size_t count) {
  const CUdeviceptr base = ReserveAddressRange(size * count);
  std::vector<CUmemGenericAllocationHandle> pages(count);
  std::vector<CUdeviceptr> allocation(count);
  const auto map = [&](std::size_t i) {
    MILLPOND_CUDA(MemMap, base + i * size, size, 0, pages[i], 0);
  };
  const auto access = [&](std::size_t i, std::size_t bytes) {
    MILLPOND_CUDA(MemSetAccess, base + i * size, bytes, &kPageAccess, 1);
  };
  Json costs = {{"pages", count}};
  costs["create"] =
      stopwatch.MeasureMean(count, [&](std::size_t i) { pages[i] = CreatePage(size); });
  costs["map"] = stopwatch.MeasureMean(count, map);
  costs["set_access"] = stopwatch.MeasureMean(count, [&](std::size_t i) { access(i, size); });
  costs["unmap"] = stopwatch.MeasureMean(
      count, [&](std::size_t i) { MILLPOND_CUDA(MemUnmap, base + i * size, size); });
  costs["map_again"] = stopwatch.MeasureMean(count, map);
  costs["set_access_all"] = stopwatch.MeasureMean(1, [&](std::size_t) { access(0, size * count); });
  costs["unmap_all"] =
      stopwatch.MeasureMean(1, [&](std::size_t) { MILLPOND_CUDA(MemUnmap, base, size * count); });
  costs["release"] =
      stopwatch.MeasureMean(count, [&](std::size_t i) { MILLPOND_CUDA(MemRelease, pages[i]); });
  costs["malloc"] = stopwatch.MeasureMean(
      count, [&](std::size_t i) { MILLPOND_CUDA(MemAlloc, &allocation[i], size); });
  costs["free"] =
      stopwatch.MeasureMean(count, [&](std::size_t i) { MILLPOND_CUDA(MemFree, allocation[i]); });
  MILLPOND_CUDA(MemAddressFree, base, size * count);
  return costs;
}

Json TimeQueries(Stopwatch& stopwatch, Testbed& testbed) {
  constexpr std::size_t kCount = 500;
  CUstream stream = testbed.AddStream();
  CUstream other = testbed.AddStream();
  CUevent event = testbed.RecordEvent(stream);
  CUstreamCaptureStatus status{};
  unsigned long long id = 0;
  const auto measure_mean = [&](const auto& call) {
    return stopwatch.MeasureMean(kCount, [&](std::size_t) { call(); });
  };
  return {
      {"event_record", measure_mean([&] { Driver().EventRecord(event, stream); })},
      {"event_query", measure_mean([&] { Driver().EventQuery(event); })},
      {"stream_wait", measure_mean([&] { Driver().StreamWaitEvent(other, event, 0); })},
      {"stream_query", measure_mean([&] { Driver().StreamQuery(stream); })},
      {"is_capturing", measure_mean([&] { Driver().StreamIsCapturing(stream, &status); })},
      {"stream_id", measure_mean([&] { Driver().StreamGetId(stream, &id); })},
      {"memory_info", measure_mean([] { internal::Context::ReadMemory(); })},
      {"process_bytes", measure_mean([&] { testbed.context().ReadProcessBytes(); })},
  };
}

Json MeasureCosts() {
  const std::unique_ptr<Testbed> testbed = Testbed::CreateReal();
  int version = 0;
  MILLPOND_CUDA(DriverGetVersion, &version);
  const internal::Context::Memory memory = internal::Context::ReadMemory();
  Json table = {{"device", Testbed::GetDeviceName()},
                {"driver", version},
                {"total_bytes", memory.total},
                {"used_at_start_bytes", memory.total - memory.free}};
  for (const bool is_busy : {false, true}) {
    Stopwatch stopwatch(*testbed, is_busy);
    Json& costs = table[is_busy ? "busy" : "idle"] = TimeQueries(stopwatch, *testbed);
    for (const std::size_t mib : {2, 8, 32, 128, 512}) {
      costs[absl::StrCat(mib, "MiB")] = TimePages(stopwatch, mib * kMiB, is_busy ? 1 : 1024 / mib);
    }
  }
  return table;
}

}  // namespace
}  // namespace millpond::bench

int main() {
  try {
    std::cout << millpond::bench::MeasureCosts().dump(1) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
