#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "allocator/base/mutex.h"
#include "allocator/platform/file.h"
#include "allocator/streams/stream_identity.h"
#include "millpond/device.h"
#include "millpond/event.h"
#include "millpond/snapshot.h"

namespace millpond::internal {

// Writes a pool's calls to a trace file. Each row is flushed before its call returns, so a killed
// process loses no row.
class TraceRecorder {
 public:
  // kShared is for a path that several processes or devices share: see FormatSharedFileName.
  enum class Naming { kExact, kShared };
  // Never overwrites a file. Throws kInvalidArgument if the file cannot be created.
  TraceRecorder(const std::filesystem::path& path, Naming naming, int device);

  // Both return the recorder for MILLPOND_TRACE, or null. All pools of a device share it, so the
  // trace covers the whole process. Only GetProcessRecorder creates it.
  static std::shared_ptr<TraceRecorder> GetProcessRecorder(Device device);
  static std::shared_ptr<TraceRecorder> FindProcessRecorder(Device device);

  // Records a free of each allocated block, for a pool that is being destroyed.
  void RecordFrees(const std::vector<BlockInfo>& blocks);

  // Buffers one row. Call it under the pool's lock, so that rows are in operation order.
  void RecordEvent(const Event& event) ABSL_LOCKS_EXCLUDED(rows_mutex_);
  // Writes the buffered rows. It can block, so call it with no pool lock held.
  void Flush() ABSL_LOCKS_EXCLUDED(file_mutex_, rows_mutex_);

 private:
  std::string path_;
  Mutex file_mutex_ ABSL_ACQUIRED_BEFORE(rows_mutex_);
  UniqueFile file_ ABSL_GUARDED_BY(file_mutex_);
  Mutex rows_mutex_;
  std::string rows_ ABSL_GUARDED_BY(rows_mutex_);
  absl::flat_hash_map<std::uintptr_t, std::uint64_t> block_ids_ ABSL_GUARDED_BY(rows_mutex_);
  absl::flat_hash_map<std::pair<CUstream, StreamKey>, std::size_t> stream_indices_
      ABSL_GUARDED_BY(rows_mutex_);
  std::uint64_t next_block_id_ ABSL_GUARDED_BY(rows_mutex_) = 0;
};

}  // namespace millpond::internal
