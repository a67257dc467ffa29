// Seeded generators of workloads. The seed also chooses each generator's parameters.
#pragma once

#include <span>
#include <string_view>

#include "bench/generated/load.h"

namespace millpond::bench {

struct Family {
  std::string_view name;
  Load (*generate)(Random&);
};
std::span<const Family> GetFamilies();
// Consecutive seeds cycle through the families.
const Family& GetFamilyOfSeed(std::uint64_t seed);
Load GenerateLoad(std::uint64_t seed);

struct LoadShape {
  std::size_t block_count = 0;
  std::size_t stream_count = 1;
};
// Log-uniform sizes with exponential or Pareto lifetimes.
Load GenerateRandomLifetimes(Random& random, LoadShape shape, bool is_heavy_tailed);
// A language model that serves concurrent requests of random lengths.
Load GenerateLlmServing(Random& random, LoadShape shape);
// Several networks that serve random batch sizes, one request per stream at a time.
Load GenerateModelServing(Random& random, LoadShape shape);

}  // namespace millpond::bench
