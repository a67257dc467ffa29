#include "bench/generated/families.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kDefaultBlockCount = 4000;
// Bounds a phase of very small blocks.
constexpr std::size_t kMaxLiveBlockCount = 1500;

// Builds a load whose calls happen in program order.
class Program {
 public:
  std::size_t Allocate(std::size_t bytes, std::size_t stream = 0) {
    load_.push_back({bytes, ++time_, kNeverFreed, static_cast<std::uint16_t>(stream)});
    allocated_bytes_ += bytes;
    peak_bytes_ = std::max(peak_bytes_, allocated_bytes_);
    return load_.size() - 1;
  }
  void Free(std::size_t index) {
    load_[index].free_time = ++time_;
    allocated_bytes_ -= load_[index].bytes;
  }
  template <typename Indices>
  void FreeAll(Indices& indices) {
    for (const std::size_t index : indices) Free(index);
    indices.clear();
  }

  std::size_t block_count() const { return load_.size(); }
  std::size_t allocated_bytes() const { return allocated_bytes_; }
  std::size_t peak_bytes() const { return peak_bytes_; }
  Load Finish() && { return std::move(load_); }

 private:
  Load load_;
  double time_ = 0;
  std::size_t allocated_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

// One size, a few sizes, or a log-uniform range of up to `max_ratio` below `max_bytes`.
class SizeDistribution {
 public:
  SizeDistribution(Random& random, std::size_t max_bytes, std::size_t max_ratio)
      : min_bytes_(max_bytes / random.DrawSize(2, max_ratio + 1) + 1), max_bytes_(max_bytes) {
    const std::array<std::size_t, 3> size_counts = {0, 1, 2 + random.DrawIndex(7)};
    std::vector<std::size_t> sizes(size_counts.at(random.DrawIndex(size_counts.size())));
    for (std::size_t& size : sizes) size = sizes.size() == 1 ? max_bytes : Draw(random);
    sizes_ = std::move(sizes);
  }

  std::size_t Draw(Random& random) const {
    return sizes_.empty() ? random.DrawSize(min_bytes_, max_bytes_)
                          : sizes_[random.DrawIndex(sizes_.size())];
  }

 private:
  std::size_t min_bytes_;
  std::size_t max_bytes_;
  std::vector<std::size_t> sizes_;
};

std::vector<std::size_t> FillWithLargeBlocks(Program& program, Random& random, std::size_t bytes) {
  const std::size_t size = random.DrawSize(bytes / 256 + 1, bytes / 8 + 2);
  std::vector<std::size_t> blocks;
  while (program.allocated_bytes() + size <= bytes) blocks.push_back(program.Allocate(size));
  return blocks;
}

// Blocks that are never freed, between temporaries. Large blocks then need the temporaries' memory.
Load GenerateLongLivedBlocks(Random& random) {
  Program program;
  const std::size_t total_bytes = random.DrawSize(2 * kGiB, 64 * kGiB);
  if (random.DrawBernoulli(1.0 / 3)) {
    std::vector<std::size_t> blocks = FillWithLargeBlocks(program, random, total_bytes);
    program.FreeAll(blocks);
  }
  const SizeDistribution long_lived_sizes(random, random.DrawSize(4 * kKiB, 256 * kMiB), 4);
  const SizeDistribution temporary_sizes(random, random.DrawSize(4 * kMiB, 512 * kMiB), 64);
  const double long_lived_probability = std::min(random.DrawLogUniform(0.05, 2), 1.0);
  const std::size_t max_temporary_count =
      random.DrawBernoulli(0.5) ? kDefaultBlockCount : random.DrawSize(1, 256);
  std::deque<std::size_t> temporaries;
  while (program.allocated_bytes() < total_bytes && program.block_count() < kDefaultBlockCount) {
    temporaries.push_back(program.Allocate(temporary_sizes.Draw(random)));
    if (random.DrawBernoulli(long_lived_probability)) {
      program.Allocate(long_lived_sizes.Draw(random));
    }
    if (temporaries.size() > max_temporary_count) {
      program.Free(temporaries.front());
      temporaries.pop_front();
    }
  }
  program.FreeAll(temporaries);
  FillWithLargeBlocks(program, random, program.peak_bytes());
  return std::move(program).Finish();
}

// Each phase has its own sizes, replaces blocks at random, and leaves a few of them allocated.
Load GeneratePhases(Random& random) {
  Program program;
  const std::size_t total_bytes = random.DrawSize(2 * kGiB, 64 * kGiB);
  const double survival_probability = random.DrawLogUniform(0.001, 0.1);
  for (std::size_t phase_count = 3 + random.DrawIndex(4); phase_count > 0; --phase_count) {
    const SizeDistribution sizes(random, random.DrawSize(kMiB, total_bytes / 16), 1024);
    const std::size_t phase_bytes = random.DrawSize(total_bytes * 3 / 4, total_bytes);
    std::vector<std::size_t> blocks;
    while (program.allocated_bytes() < phase_bytes && blocks.size() < kMaxLiveBlockCount) {
      blocks.push_back(program.Allocate(sizes.Draw(random)));
    }
    for (std::size_t count = random.DrawIndex(blocks.size() + 1); count > 0; --count) {
      std::size_t& block = blocks[random.DrawIndex(blocks.size())];
      program.Free(block);
      block = program.Allocate(sizes.Draw(random));
    }
    std::erase_if(blocks, [&](std::size_t) { return random.DrawBernoulli(survival_probability); });
    program.FreeAll(blocks);
  }
  return std::move(program).Finish();
}

}  // namespace

Load GenerateRandomLifetimes(Random& random, LoadShape shape, bool is_heavy_tailed) {
  const std::size_t min_bytes = random.DrawSize(512, kMiB);
  const std::size_t max_bytes = random.DrawSize(16 * kMiB, kGiB);
  const double mean_lifetime = random.DrawLogUniform(50, 1000);
  const double pareto_shape = random.DrawUniform(1.05, 1.8);
  Load load(shape.block_count);
  double time = 0;
  for (LoadBlock& block : load) {
    block.bytes = random.DrawSize(min_bytes, max_bytes);
    block.allocation_time = ++time;
    block.free_time = time + (is_heavy_tailed ? random.DrawPareto(mean_lifetime / 4, pareto_shape)
                                              : random.DrawExponential(mean_lifetime));
    block.stream = static_cast<std::uint16_t>(random.DrawIndex(shape.stream_count));
  }
  return load;
}

Load GenerateLlmServing(Random& random, LoadShape shape) {
  Program program;
  const std::size_t token_bytes = (2 + random.DrawIndex(15)) * kKiB;  // One hidden state.
  const std::size_t layer_count = 4 + random.DrawIndex(13);
  const std::size_t max_token_count = random.DrawSize(1024, 16384);
  const std::size_t vocabulary_bytes = random.DrawSize(64 * kKiB, 512 * kKiB);
  for (std::size_t layer = 0; layer < layer_count; ++layer) {
    for (const std::size_t factor : {3, 1, 4, 4}) {
      program.Allocate(factor * token_bytes * token_bytes / 2);
    }
  }
  struct Request {
    std::size_t token_count = 0;
    std::vector<std::size_t> cache_blocks;
  };
  std::vector<Request> requests(std::max(shape.stream_count, random.DrawSize(4, 64)));
  while (program.block_count() < shape.block_count) {
    const std::size_t index = random.DrawIndex(requests.size());
    const std::size_t stream = index % shape.stream_count;
    Request& request = requests[index];
    // A turn either starts a conversation, or extends it and copies its key-value cache.
    const std::size_t new_token_count = random.DrawSize(16, max_token_count);
    if (request.token_count + new_token_count > max_token_count || random.DrawBernoulli(0.5)) {
      program.FreeAll(request.cache_blocks);
      request.token_count = 0;
    }
    request.token_count += new_token_count;
    const std::size_t hidden_bytes = new_token_count * token_bytes;
    std::size_t hidden = program.Allocate(hidden_bytes, stream);
    for (std::size_t layer = 0; layer < layer_count; ++layer) {
      const std::size_t attention = program.Allocate(3 * hidden_bytes, stream);
      const std::size_t cache = program.Allocate(2 * request.token_count * token_bytes, stream);
      if (layer < request.cache_blocks.size()) {
        program.Free(std::exchange(request.cache_blocks[layer], cache));
      } else {
        request.cache_blocks.push_back(cache);
      }
      program.Free(attention);
      const std::size_t expansion = program.Allocate(4 * hidden_bytes, stream);
      program.Free(std::exchange(hidden, program.Allocate(hidden_bytes, stream)));
      program.Free(expansion);
    }
    program.Free(program.Allocate(vocabulary_bytes, stream));
    program.Free(hidden);
  }
  return std::move(program).Finish();
}

Load GenerateModelServing(Random& random, LoadShape shape) {
  Program program;
  // For each model, the activation bytes per sample of each layer.
  std::vector<std::vector<std::size_t>> models(2 + random.DrawIndex(5));
  for (std::vector<std::size_t>& layers : models) {
    std::size_t bytes = random.DrawSize(256, 16384) * kKiB;
    for (std::size_t count = 8 + random.DrawIndex(40); count > 0; --count) {
      program.Allocate(random.DrawSize(16, 32768) * kKiB);
      if (random.DrawBernoulli(0.15)) bytes = bytes / 2 + 1;
      layers.push_back(random.DrawBernoulli(0.3) ? 4 * bytes : bytes);
    }
  }
  const std::size_t max_batch_size = random.DrawSize(4, 65);
  struct Request {
    std::span<const std::size_t> remaining_layers;
    std::size_t batch_size = 0;
    std::deque<std::size_t> activations;  // The latest two, for a residual connection.
  };
  std::vector<Request> requests(shape.stream_count);
  while (program.block_count() < shape.block_count) {
    const std::size_t stream = random.DrawIndex(requests.size());
    Request& request = requests[stream];
    if (request.remaining_layers.empty()) {
      program.FreeAll(request.activations);
      request.remaining_layers = models[random.DrawIndex(models.size())];
      request.batch_size = 1 + random.DrawIndex(max_batch_size);
    }
    request.activations.push_back(
        program.Allocate(request.batch_size * request.remaining_layers.front(), stream));
    request.remaining_layers = request.remaining_layers.subspan(1);
    if (request.activations.size() > 2) {
      program.Free(request.activations.front());
      request.activations.pop_front();
    }
  }
  return std::move(program).Finish();
}

std::span<const Family> GetFamilies() {
  static constexpr std::array<Family, 6> kFamilies = {{
      {"long-lived", GenerateLongLivedBlocks},
      {"phases", GeneratePhases},
      {"exponential",
       [](Random& random) {
         return GenerateRandomLifetimes(random, {kDefaultBlockCount, random.DrawSize(1, 9)}, false);
       }},
      {"heavy-tailed",
       [](Random& random) {
         return GenerateRandomLifetimes(random, {kDefaultBlockCount, random.DrawSize(1, 9)}, true);
       }},
      {"llm-serving",
       [](Random& random) {
         return GenerateLlmServing(random, {kDefaultBlockCount, random.DrawSize(1, 33)});
       }},
      {"model-serving",
       [](Random& random) {
         return GenerateModelServing(random, {kDefaultBlockCount, random.DrawSize(1, 257)});
       }},
  }};
  return kFamilies;
}

const Family& GetFamilyOfSeed(std::uint64_t seed) {
  return GetFamilies()[seed % GetFamilies().size()];
}

Load GenerateLoad(std::uint64_t seed) {
  Random random(seed);
  return GetFamilyOfSeed(seed).generate(random);
}

}  // namespace millpond::bench
