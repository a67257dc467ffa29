#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "millpond/export.h"

namespace millpond {

/// A pool's configuration. Sizes are in bytes. The defaults need no tuning.
struct MILLPOND_EXPORT Options {
  /// The maximum that the pool reserves from the driver: allocated plus cached bytes.
  std::optional<std::size_t> limit = std::nullopt;
  /// The maximum fraction of device memory that the process uses, in (0, 1]. It counts every pool,
  /// and also the CUDA context and the libraries' own memory if NVML reports them.
  double fraction = 1.0;
  /// The maximum that one growth reserves beyond the request, rounded up to the driver's allocation
  /// granularity.
  std::optional<std::size_t> max_growth = std::nullopt;
  /// Bytes to reserve immediately. The background thread and requests from other processes do not
  /// shrink the pool below this.
  std::size_t preallocate = 0;
  /// Device memory that the pool leaves free for libraries and other processes, unless a request
  /// cannot be satisfied otherwise. The default is 1/64 of device memory, and at most 1 GiB.
  std::optional<std::size_t> headroom = std::nullopt;
  /// Disables caching: each block is one driver allocation, so compute-sanitizer detects overruns.
  bool debug = false;
  /// Allows freeing a block that other streams still use without calling Pool::RecordUse, as
  /// PyTorch's allocator does. The freeing stream can reuse the block immediately; other streams
  /// only after all work enqueued on the device before the free has completed. Every graph capture
  /// on the device must then be passed to Pool::AnnounceCapture, or call a pool on its stream.
  bool allow_unrecorded_uses = false;
  /// The file to which a failed request writes the pool's state, for `millpond report`. Empty
  /// disables it. It contains the latest failure, and earlier snapshots move to numbered files.
  std::string oom_snapshot = {};
  /// The decay window of the cache. A background thread releases cached memory above the peak of
  /// allocated bytes in the last `idle_seconds`, so an idle pool releases its whole cache. The
  /// window is 4 times shorter on a nearly full device, and longer if the job's peak recurs at
  /// longer intervals. 0 disables decay, and the pool then also keeps its cache when another
  /// process requests memory.
  double idle_seconds = 20;
  /// The maximum of host-backed pages that serve the requests that would otherwise fail, also
  /// beyond `limit` and `fraction`. Kernels access them about 60 times slower. Optional requests,
  /// graph captures, private pools, shareable blocks and `debug` never use them.
  std::size_t host_overflow = 0;

  /// Returns a copy with `text` applied, for example "limit=8GiB,headroom=512MiB". Throws Error
  /// (kInvalidArgument) for an unknown name or an invalid value.
  Options With(std::string_view text) const;

  /// Returns the defaults with the environment variable MILLPOND_OPTIONS applied.
  static Options FromEnvironment();

  /// Throws Error (kInvalidArgument) if a value is out of range, or `preallocate` exceeds `limit`.
  void Validate() const;

#ifdef __cpp_impl_three_way_comparison
  friend bool operator==(const Options&, const Options&) = default;
#endif
};

}  // namespace millpond
