#pragma once

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "millpond/device.h"
#include "millpond/export.h"
#include "millpond/snapshot.h"
#include "millpond/statistics.h"

namespace millpond {

enum class ErrorCode {
  kOutOfMemory = 1,
  kInvalidArgument,  ///< An invalid size, option, device or stream.
  kInvalidPointer,   ///< Not the start of an allocated block of this pool.
  kNoDriver,         ///< The CUDA driver is missing, too old or has no device.
  kDeviceFault,      ///< The context has a sticky error from earlier work. Not a lack of memory.
  kDriver,           ///< Any other error from the driver.
  kProcessState,     ///< Called in a forked child, or while the process exits.
  kNoLibrary,        ///< cuBLAS or cuDNN is missing, or its version is incompatible.
  kLibrary,          ///< A call under Libraries::Guard failed, and not for lack of memory.
};

/// The base class of Millpond's exceptions. The pool that threw one remains consistent and usable.
class MILLPOND_EXPORT Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

/// What prevented a pool from growing: the device's free memory, Options::limit, Options::fraction
/// or the process's Quota.
enum class Bound { kCard, kLimit, kFraction, kQuota };

/// The state of the pool and the device when a request failed. `card_*` fields describe the device,
/// or the host if `is_host_memory` is true.
struct Shortage {
  Device device{0};
  std::size_t requested_bytes = 0;
  /// If a call under Libraries::Guard failed, its name and status. `requested_bytes` is then 0.
  std::string failed_call;
  bool was_retried = true;  ///< False if GuardedCall::may_repeat was false.
  bool is_host_memory = false;
  Statistics pool;
  std::size_t card_total_bytes = 0;
  std::size_t card_free_bytes = 0;
  std::size_t other_pools_bytes = 0;  ///< Reserved by this process's other pools on the device.
  /// Used by this process's CUDA context and libraries. Unset if NVML does not report it.
  std::optional<std::size_t> outside_pools_bytes = std::nullopt;
  /// Used by other processes. If `outside_pools_bytes` is unset, it includes those bytes too.
  std::size_t others_bytes = 0;
  Bound bound = Bound::kCard;
  std::size_t bound_bytes = 0;
  std::size_t quota_used_bytes = 0;       ///< If `bound` is kQuota, the bytes that count toward it.
  std::vector<BlockInfo> largest_blocks;  ///< The pool's largest allocated blocks, in that order.
  std::vector<ClientUsage> clients;
  bool in_capture = false;           ///< Whether the requesting stream was capturing a graph.
  std::vector<SlowPathStage> tried;  ///< The stages that ran for this request.
  /// If the cache exceeds the missing bytes, some allocated blocks whose pages hold that cache.
  std::vector<BlockInfo> pinning_blocks;
  /// The value of Options::host_overflow that would have served the request, or 0 if none would.
  std::size_t sufficient_overflow_bytes = 0;
};

/// Thrown when no memory that Millpond has reserved or can reclaim satisfies a request. what()
/// gives the usage, the cause and advice. A handler for std::bad_alloc also catches it.
class MILLPOND_EXPORT OutOfMemory : public Error {
 public:
  explicit OutOfMemory(Shortage shortage);
  const Shortage& shortage() const { return shortage_; }

 private:
  Shortage shortage_;
};

}  // namespace millpond
