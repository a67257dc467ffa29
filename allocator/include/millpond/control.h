// Inspects and controls running Millpond processes through their control sockets. It reaches those
// of the caller's user, or of every user for root. None of these functions initializes CUDA.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "millpond/export.h"
#include "millpond/statistics.h"

namespace millpond {

struct ClientStatus {
  std::string name;
  std::size_t live_bytes = 0;
  std::size_t peak_live_bytes = 0;
  std::uint64_t allocations = 0;
};

struct FailureRecord {
  std::int64_t unix_time_seconds = 0;
  std::size_t requested_bytes = 0;
  std::string summary;  ///< The first line of the error message.
};

/// Its strings come from another process, and may contain any bytes.
struct PoolStatus {
  std::uint64_t id = 0;  ///< Unique within the process.
  int device = 0;        ///< The ordinal within the process.
  std::string device_uuid;
  bool is_pinned_host = false;
  bool is_default = false;
  /// The lowest of the pool's `limit`, its `fraction` and the process's quota.
  std::optional<std::size_t> limit_bytes;
  std::optional<std::size_t> quota_bytes;
  Statistics statistics;
  std::vector<ClientStatus> clients;
  std::vector<FailureRecord> recent_failures;  ///< Oldest first.
};

struct ProcessStatus {
  enum class State {
    kRunning,
    kStopped,       ///< By a signal or a debugger.
    kUnresponsive,  ///< It did not respond within the timeout.
    kIncompatible,  ///< Its response is not of this version of Millpond.
  };
  int pid = 0;
  std::string name;
  State state = State::kRunning;
  std::vector<PoolStatus> pools;  ///< Empty unless `state` is kRunning.
};

/// Queries the processes in `pids`, or all if it is empty, concurrently. Returns them in order of
/// pid. It waits neither for a stopped process nor for one that has not answered an earlier call.
MILLPOND_EXPORT std::vector<ProcessStatus> ListProcesses(std::chrono::milliseconds timeout,
                                                         const std::vector<int>& pids = {});

struct ControlResult {
  std::size_t released_bytes = 0;
  ProcessStatus process;  ///< After the change.
};

// The following throw Error (kInvalidArgument) if `pid` is not a Millpond process or rejects the
// request, and Error (kProcessState) if it is stopped or does not respond within `timeout`.

/// Applies option `text` to the process's current and future default pools, and its `limit` and
/// `fraction` to the quota. Releases the cache above a new bound, but no allocated block.
MILLPOND_EXPORT ControlResult SetProcessOptions(int pid, std::string_view text,
                                                std::chrono::milliseconds timeout);

/// Releases the cache of the process's device pools, without synchronizing the device.
MILLPOND_EXPORT ControlResult TrimProcess(int pid, std::chrono::milliseconds timeout);

/// Writes the blocks of one pool to a new file, for `millpond report`. Without `pool_id`, it
/// selects the pool with the most reserved bytes.
MILLPOND_EXPORT void WriteProcessSnapshot(int pid, std::optional<std::uint64_t> pool_id,
                                          const std::filesystem::path& path,
                                          std::chrono::milliseconds timeout);

}  // namespace millpond
