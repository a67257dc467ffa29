// Measures Millpond beside the baseline allocators on generated workloads, on the emulator. Exits
// with status 1 if a target is missed.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <map>

#include "absl/strings/str_format.h"
#include "bench/generated/capacity_loss.h"
#include "bench/generated/families.h"
#include "bench/trace/csv.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

struct Seeds {
  std::uint64_t first = 1'000'000;  // The policy is tuned only on seeds below 1,000.
  std::uint64_t count = 0;
};

double Divide(std::size_t numerator, std::size_t denominator) {
  return static_cast<double>(numerator) / static_cast<double>(denominator);
}

bool ReportCapacityLoss(Seeds seeds, bool is_verbose) {
  std::map<std::string_view, std::vector<CapacityLoss>> losses_by_family;
  for (std::uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    const CapacityLoss loss = MeasureCapacityLoss(ConvertToTrace(GenerateLoad(seed)));
    const std::string family(GetFamilyOfSeed(seed).name);
    if (is_verbose && !loss.IsWithin(1.02)) {
      absl::PrintF("Seed %d, %s: %.3f times %s\n", seed, family, loss.ratio(),
                   FormatSize(loss.baseline_bytes));
    }
    losses_by_family[GetFamilyOfSeed(seed).name].push_back(loss);
    losses_by_family["all"].push_back(loss);
  }
  absl::PrintF("| Family | Loads | Within 1.02 | Within 1.10 | Median | Worst |\n");
  absl::PrintF("|---|--:|--:|--:|--:|--:|\n");
  bool is_met = true;
  for (auto& [family, losses] : losses_by_family) {
    std::ranges::sort(losses, {}, &CapacityLoss::ratio);
    const std::size_t close_count =
        std::ranges::count_if(losses, [](CapacityLoss loss) { return loss.IsWithin(1.02); });
    const std::size_t bounded_count =
        std::ranges::count_if(losses, [](CapacityLoss loss) { return loss.ratio() <= 1.10; });
    absl::PrintF("| %s | %d | %d | %d | %.3f | %.3f |\n", std::string(family), losses.size(),
                 close_count, bounded_count, losses[losses.size() / 2].ratio(),
                 losses.back().ratio());
    if (family == "all") {
      is_met = Divide(close_count, losses.size()) >= 0.99 && bounded_count == losses.size();
    }
  }
  return is_met;
}

bool ReportWaste(Seeds seeds) {
  constexpr std::size_t kBlockCount = 25'000;
  absl::PrintF("| Load | Streams | Wasted MiB | ES | Ratio | Target | Driver ms | ES | Waits |\n");
  absl::PrintF("|---|--:|--:|--:|--:|--:|--:|--:|--:|\n");
  bool is_met = true;
  for (const std::string load_name : {"exponential", "llm-serving", "model-serving"}) {
    for (const std::size_t stream_count : {1, 8, 48}) {
      struct Total {
        std::size_t wasted_bytes = 0;
        double driver_milliseconds = 0;
        std::uint64_t wait_count = 0;
      } millpond, expandable;
      for (std::uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
        Random random(seed);
        const LoadShape shape{kBlockCount, stream_count};
        const Trace trace = ConvertToTrace(
            load_name == "exponential"   ? GenerateRandomLifetimes(random, shape, false)
            : load_name == "llm-serving" ? GenerateLlmServing(random, shape)
                                         : GenerateModelServing(random, shape));
        for (const auto& [name, total] :
             {std::pair("millpond", &millpond), std::pair("torch-expandable", &expandable)}) {
          Setup setup = MakeUncheckedSetup(name);
          setup.emulation.checks = true;  // Otherwise the emulator counts no waits.
          const RunResult result = Replay(trace, setup);
          total->wasted_bytes += result.peak_held_bytes - trace.peak_live_bytes;
          total->driver_milliseconds += result.counts->modelled_microseconds / 1000;
          total->wait_count += result.counts->stream_waits;
        }
      }
      const double ratio = Divide(millpond.wasted_bytes, expandable.wasted_bytes);
      const double target = stream_count == 1 ? 0.5 : 0.1;
      is_met = is_met && ratio <= target;
      absl::PrintF("| %s | %d | %d | %d | %.2f | %.2f | %.0f | %.0f | %d |\n", load_name,
                   stream_count, millpond.wasted_bytes / kMiB, expandable.wasted_bytes / kMiB,
                   ratio, target, millpond.driver_milliseconds, expandable.driver_milliseconds,
                   millpond.wait_count);
    }
  }
  return is_met;
}

bool ReportDrift(Seeds seeds) {
  absl::PrintF(
      "| Seed | Lag | Reserved / peak at 100,000 rows | At 5 million |\n|--:|--:|--:|--:|\n");
  bool is_met = true;
  for (std::uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    for (const std::uint64_t lag : {64, 2000}) {
      const auto measure_ratio = [&](std::size_t row_count) {
        Random random(seed);
        const Trace trace = ConvertToTrace(GenerateLlmServing(random, {row_count / 2, 32}));
        Setup setup = MakeUncheckedSetup("millpond");
        setup.emulation.lag = lag;
        return Divide(Replay(trace, setup).peak_held_bytes, trace.peak_live_bytes);
      };
      const double early = measure_ratio(100'000);
      const double late = measure_ratio(5'000'000);
      is_met = is_met && late <= 1.05 * early;
      absl::PrintF("| %d | %d | %.3f | %.3f |\n", seed, lag, early, late);
    }
  }
  return is_met;
}

bool ReportSearch(Seeds seeds, int step_count, const std::string& output_directory) {
  bool is_met = true;
  for (std::uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    Random random(seed);
    const Trace trace =
        ConvertToTrace(MaximizeCapacityLoss(GenerateLoad(seed), random, step_count));
    const CapacityLoss loss = MeasureCapacityLoss(trace);
    absl::PrintF("Seed %d, %s: %.3f times %s\n", seed, std::string(GetFamilyOfSeed(seed).name),
                 loss.ratio(), FormatSize(loss.baseline_bytes));
    is_met = is_met && loss.ratio() <= 1.10;
    if (!output_directory.empty()) {
      WriteCsvTrace(trace, absl::StrFormat("%s/%d.csv", output_directory, seed));
    }
  }
  return is_met;
}

int Run(int argument_count, char** arguments) {
  CLI::App app("Measures Millpond on generated workloads, on the emulator");
  app.require_subcommand(1);
  Seeds seeds;
  bool is_met = true;
  const auto add_command = [&](const char* name, const char* description,
                               std::uint64_t default_count, const std::function<bool()>& report) {
    CLI::App* command = app.add_subcommand(name, description);
    command->add_option("--seed", seeds.first, "The first seed")->capture_default_str();
    command->add_option("--count", seeds.count, "The number of seeds")
        ->default_str(std::to_string(default_count));
    return command->callback([&, default_count, report] {
      if (seeds.count == 0) seeds.count = default_count;
      is_met = report();
    });
  };
  bool is_verbose = false;
  add_command("fit", "The smallest device, beside cuda-malloc and PyTorch's default", 1000, [&] {
    return ReportCapacityLoss(seeds, is_verbose);
  })->add_flag("--verbose", is_verbose, "List the loads that need over 1.02 times");
  add_command("waste", "Wasted memory on loads that never repeat, beside expandable segments", 6,
              [&] { return ReportWaste(seeds); });
  add_command("drift", "Reserved over peak allocated bytes in a long run on 32 streams", 2,
              [&] { return ReportDrift(seeds); });
  int step_count = 100;
  std::string output_directory;
  CLI::App* search = add_command("search", "Mutate loads to maximize the loss that fit reports", 6,
                                 [&] { return ReportSearch(seeds, step_count, output_directory); });
  search->add_option("--steps", step_count, "Mutations per load; 0 keeps the generated load");
  search->add_option("--output-directory", output_directory, "Where to write SEED.csv")
      ->check(CLI::ExistingDirectory);
  CLI11_PARSE(app, argument_count, arguments);
  return is_met ? 0 : 1;
}

}  // namespace
}  // namespace millpond::bench

int main(int argument_count, char** arguments) {
  try {
    return millpond::bench::Run(argument_count, arguments);
  } catch (const std::exception& error) {
    absl::FPrintF(stderr, "%s\n", error.what());
    return 2;
  }
}
