#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "millpond/libraries.h"

namespace millpond {
namespace internal {
class PlanCache;
}

enum class DataType { kFloat, kHalf, kBfloat16 };
enum class Layout { kChannelsFirst, kChannelsLast };
enum class ConvPass { kForward, kBackwardData, kBackwardFilter };

/// A cross-correlation of packed tensors, accumulated in float.
struct MILLPOND_EXPORT ConvShape {
  /// {height, width} if `rank` is 2, and {depth, height, width} if it is 3.
  using Extents = std::array<int, 3>;

  int batch = 1;
  int in_channels = 1;
  int out_channels = 1;
  Extents input{};
  Extents filter{};
  Extents padding{};
  Extents stride{1, 1, 1};
  Extents dilation{1, 1, 1};
  int groups = 1;
  int rank = 2;
  DataType type = DataType::kFloat;
  Layout layout = Layout::kChannelsFirst;

  /// Each throws Error (kInvalidArgument) if the shape is invalid.
  Extents output() const;
  std::size_t input_bytes() const;
  std::size_t filter_bytes() const;
  std::size_t output_bytes() const;

#ifdef __cpp_impl_three_way_comparison
  friend auto operator<=>(const ConvShape&, const ConvShape&) = default;
#endif
};

/// Device pointers to the three tensors or their gradients. kForward overwrites `output`,
/// kBackwardData `input` and kBackwardFilter `filter`. The overwritten tensor must not overlap the
/// other two.
struct ConvTensors {
  void* input = nullptr;
  void* filter = nullptr;
  void* output = nullptr;
};

struct ConvOptions {
  /// Plans that need a larger workspace, in bytes, are skipped.
  std::optional<std::size_t> workspace_cap = std::nullopt;
  /// Benchmarks the plans at the first call for each shape outside a graph capture. That call
  /// synchronizes the stream.
  bool autotune = false;
  /// Uses only deterministic plans, selected by shape and `workspace_cap` alone: no autotuning, and
  /// no fallback to another plan when memory is low.
  bool deterministic = false;
  /// The capacity of the LRU plan cache, in (shape, pass) entries.
  std::size_t cached_shapes = 4096;
};

struct ConvStatistics {
  std::uint64_t calls = 0;
  std::uint64_t fallbacks = 0;  ///< Calls that used a slower plan for lack of memory.
  std::uint64_t capped = 0;     ///< Calls that skipped a faster plan because of `workspace_cap`.
  std::uint64_t plans_built = 0;
  std::uint64_t shapes_tuned = 0;
  std::size_t cached_shapes = 0;
};

/// The arguments for cudnnSetConvolutionMathType and for cudnnConvolutionForward, BackwardData or
/// BackwardFilter.
struct LegacyChoice {
  int algorithm = 0;
  int math_type = 0;
  Workspace workspace;
};

/// Runs cuDNN convolutions with workspaces from a pool. Each call uses the fastest plan whose
/// workspace Pool::TryAllocate can allocate. If there is none, it calls Pool::Allocate for the plan
/// with the smallest workspace. Thread-safe. `libraries` must outlive this object.
class MILLPOND_EXPORT Convolutions {
 public:
  explicit Convolutions(Libraries& libraries, const ConvOptions& options = {});
  Convolutions(const Convolutions&) = delete;
  Convolutions& operator=(const Convolutions&) = delete;
  ~Convolutions();

  /// Enqueues `pass` on `stream` through cuDNN's graph API.
  void Run(ConvPass pass, const ConvShape& shape, const ConvTensors& tensors, Stream stream);

  /// Selects an algorithm and allocates its workspace, for callers of cuDNN's legacy API. Enqueue
  /// the pass on `stream` before destroying the result. Autotuning overwrites the pass's output.
  LegacyChoice Choose(ConvPass pass, const ConvShape& shape, const ConvTensors& tensors,
                      Stream stream);

  ConvStatistics statistics() const;

 private:
  std::unique_ptr<internal::PlanCache> cache_;
};

}  // namespace millpond
