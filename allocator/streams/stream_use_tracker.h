#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "allocator/streams/capture_tracker.h"
#include "allocator/streams/stream_registry.h"

namespace millpond::internal {

// Records for the blocks that other streams or graphs use, that are bound to a stream, or that are
// exported. After its free, such a block is pending until those uses have completed.
class StreamUseTracker {
 public:
  StreamUseTracker(Heap& heap, StreamRegistry& streams, CaptureTracker& captures)
      : heap_(heap), streams_(streams), captures_(captures) {}

  void Add(BlockId id, StreamState& stream);
  enum class InCapture { kAllocated, kUsed, kFreed };
  void Add(BlockId id, const Capture& capture, InCapture kind);
  bool WasAllocatedIn(BlockId id, const Capture& capture) const;

  // Returns the state on which Pool::Free(pointer) frees the block, or null.
  StreamState* FindBoundStream(BlockId id) const;
  void BindStream(BlockId id, StreamState& stream);

  // A number that identifies an allocated block until it is freed. Assigned by the first call.
  std::uint64_t AssignExportSerial(BlockId id);
  bool HasExportSerial(BlockId id, std::uint64_t serial) const;
  bool IsExported(BlockId id) const;

  // Closes the record and returns true if only this capture, on one stream, has used the block.
  bool Recycle(BlockId id, const Capture& capture);
  // Removes and returns the pending blocks that only `graph_pool` retains.
  std::vector<BlockId> Recycle(const GraphPoolState& graph_pool);

  // The first step of a free. If it throws, the block is still allocated.
  void RecordUseEvents(BlockId id, const StreamState* freeing);
  // The second step, with the freeing stream's position. Returns false if no other stream or graph
  // used the block, which is then not pending.
  bool Defer(BlockId id, StreamPosition freed);

  // Makes a block that was taken from a free list pending until its last work has finished.
  void DeferUntil(BlockId id, StreamPosition freed);

  // Passes on each pending block whose other uses have completed.
  void CollectCompleted(const std::function<void(BlockId, StreamPosition)>& insert_free_block);

  // A pending block that no graph retains, and the work that must complete before its reuse.
  struct Pending {
    BlockId id{};
    absl::InlinedVector<StreamPosition, 3> positions;
    WaitCost wait_cost = kNoWait;
  };
  // Returns those that `user`, or the host if that is null, can wait for, cheapest first.
  std::vector<Pending> ListPending(const StreamState* user, WaitCost max_wait_cost) const;
  // For a block whose positions the caller has waited for.
  void RemovePending(BlockId id);

  std::size_t CountDeferredForReleaseBytes() const;
  std::size_t pending_bytes() const { return pending_bytes_; }
  std::vector<BlockId> ListPendingIds() const;
  bool IsAnyBlockRetainedByGraph() const;

 private:
  struct Record {
    BlockId id{};
    StreamPosition freed;
    absl::InlinedVector<StreamPosition, 2> streams;  // The free sets the sequence numbers.
    GraphUsers graphs;
    Capture allocated_in;
    StreamState* bound_stream = nullptr;  // Referenced until the record closes.
    std::uint64_t export_serial = 0;
    bool is_used_in_capture = false;
    bool is_pending = false;
    bool is_deferred_for_release = false;

    bool IsPrivate() const { return bound_stream != nullptr && bound_stream->IsPrivate(); }
    bool IsRetainedByGraph() const;
    bool IsOnlyIn(const GraphPoolState& graph_pool) const;
  };

  Record& GetRecord(BlockId id);
  bool IsRetained(const Record& record) const;
  StreamPosition RecordUseEvent(BlockId id, StreamState& stream);
  void CloseRecord(std::uint32_t index);

  Heap& heap_;
  StreamRegistry& streams_;
  CaptureTracker& captures_;
  std::vector<Record> records_;
  std::vector<std::uint32_t> unused_;
  std::vector<std::uint32_t> pending_;  // Removed records stay until the next CollectCompleted.
  std::size_t pending_bytes_ = 0;
  std::uint64_t last_export_serial_ = 0;
};

}  // namespace millpond::internal
