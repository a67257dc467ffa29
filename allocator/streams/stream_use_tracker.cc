#include "allocator/streams/stream_use_tracker.h"

#include <algorithm>

#include "allocator/base/errors.h"

namespace millpond::internal {
namespace {

std::uint32_t GetRecordIndex(const Block& block) { return static_cast<std::uint32_t>(block.right); }

}  // namespace

bool StreamUseTracker::Record::IsRetainedByGraph() const { return !graphs.AreUnreferenced(); }

bool StreamUseTracker::Record::IsOnlyIn(const GraphPoolState& graph_pool) const {
  return allocated_in.graph_pool.get() == &graph_pool && graphs.IsOnly(graph_pool);
}

StreamUseTracker::Record& StreamUseTracker::GetRecord(BlockId id) {
  Block& block = heap_[id];
  if (!block.has_use_record) {
    if (unused_.empty()) {
      records_.emplace_back();
      unused_.push_back(records_.size() - 1);
    }
    block.right = static_cast<BlockId>(unused_.back());
    block.has_use_record = true;
    unused_.pop_back();
    records_[GetRecordIndex(block)].id = id;
  }
  return records_[GetRecordIndex(block)];
}

void StreamUseTracker::Add(BlockId id, StreamState& stream) {
  auto& streams = GetRecord(id).streams;
  if (std::ranges::find(streams, stream.free_list.id(), &StreamPosition::free_list_id) !=
      streams.end())
    return;
  streams.push_back({.free_list_id = stream.free_list.id()});
  ++stream.reference_count;
}

void StreamUseTracker::Add(BlockId id, const Capture& capture, InCapture kind) {
  Record& record = GetRecord(id);
  if (kind == InCapture::kAllocated) record.allocated_in = capture;
  if (kind == InCapture::kUsed) record.is_used_in_capture = true;
  // A private pool's graphs never run concurrently with the work that reuses its memory.
  if (!record.IsPrivate()) record.graphs.Add(capture);
}

StreamState* StreamUseTracker::FindBoundStream(BlockId id) const {
  return heap_[id].has_use_record ? records_[GetRecordIndex(heap_[id])].bound_stream : nullptr;
}

void StreamUseTracker::BindStream(BlockId id, StreamState& stream) {
  GetRecord(id).bound_stream = &stream;
  ++stream.reference_count;
}

std::uint64_t StreamUseTracker::AssignExportSerial(BlockId id) {
  std::uint64_t& serial = GetRecord(id).export_serial;
  if (serial == 0) serial = ++last_export_serial_;
  return serial;
}

bool StreamUseTracker::HasExportSerial(BlockId id, std::uint64_t serial) const {
  return serial != 0 && heap_[id].has_use_record &&
         records_[GetRecordIndex(heap_[id])].export_serial == serial;
}

bool StreamUseTracker::IsExported(BlockId id) const {
  return heap_[id].has_use_record && records_[GetRecordIndex(heap_[id])].export_serial != 0;
}

bool StreamUseTracker::IsRetained(const Record& record) const {
  return record.IsRetainedByGraph() ||
         (record.IsPrivate() && record.is_used_in_capture && captures_.HasKnownCapture());
}

bool StreamUseTracker::WasAllocatedIn(BlockId id, const Capture& capture) const {
  const Block& block = heap_[id];
  if (!block.has_use_record) return false;
  const Capture& origin = records_[GetRecordIndex(block)].allocated_in;
  return origin && origin.id == capture.id;
}

// A remapped block stays pending, since a graph needs its pages to keep their address.
bool StreamUseTracker::Recycle(BlockId id, const Capture& capture) {
  if (!WasAllocatedIn(id, capture) || heap_[id].is_remapped) return false;
  const Record& record = GetRecord(id);
  if (!record.IsOnlyIn(*capture.graph_pool) || record.is_used_in_capture || !record.streams.empty())
    return false;
  heap_[id].has_use_record = false;
  CloseRecord(GetRecordIndex(heap_[id]));
  return true;
}

std::vector<BlockId> StreamUseTracker::Recycle(const GraphPoolState& graph_pool) {
  const auto has_completed = [this](StreamPosition position) {
    return streams_.HasCompleted(position);
  };
  std::vector<BlockId> ids;
  for (const std::uint32_t index : pending_) {
    const Record& record = records_[index];
    if (record.is_pending && record.IsOnlyIn(graph_pool) && !heap_[record.id].is_remapped &&
        streams_.IsReusableByAnyStream(record.freed) &&
        std::ranges::all_of(record.streams, has_completed)) {
      ids.push_back(record.id);
      RemovePending(record.id);
    }
  }
  return ids;
}

StreamPosition StreamUseTracker::RecordUseEvent(BlockId id, StreamState& stream) {
  // Only its own thread can record an event on a per-thread stream, and does so at its next call.
  if (stream.handle == CU_STREAM_PER_THREAD && stream.key != GetThreadKey())
    return stream.GetPosition();
  if (stream.handle == CU_STREAM_LEGACY) {
    // Without an event now, a later miss or release records one.
    const StreamPosition position = stream.GetPosition();
    if (!stream.IsAttached() || StreamRegistry::MayThreadUseLegacyStream()) {
      streams_.RecordEventIfNeeded(stream, kEventAtFree);
    }
    return position;
  }
  if (IsCapturing(*stream.context, stream.handle)) {
    Add(id,
        captures_.RegisterCapture(stream.handle, stream.graph_pool, stream.announcement_count > 0),
        InCapture::kUsed);
    return stream.GetPosition();
  }
  const StreamPosition position = stream.GetPosition();
  streams_.RecordEvent(stream, kEventAtFree);
  return position;
}

void StreamUseTracker::RecordUseEvents(BlockId id, const StreamState* freeing) {
  Record& record = GetRecord(id);
  if (record.IsPrivate() && freeing != record.bound_stream) {
    ThrowInvalidArgument(
        "A block of a private pool must be freed with Free(pointer), without naming a stream.");
  }
  absl::InlinedVector<StreamPosition, 2> positions;
  for (const StreamPosition use : record.streams) {
    if (StreamState& stream = streams_.GetStream(use.free_list_id); &stream != freeing)
      positions.push_back(RecordUseEvent(id, stream));
  }
  for (const StreamPosition use : record.streams)
    --streams_.GetStream(use.free_list_id).reference_count;
  record.streams = positions;
}

bool StreamUseTracker::Defer(BlockId id, StreamPosition freed) {
  Record& record = GetRecord(id);
  if (record.streams.empty() && record.graphs.empty() && !record.is_used_in_capture) {
    heap_[id].has_use_record = false;
    CloseRecord(GetRecordIndex(heap_[id]));
    return false;
  }
  record.freed = freed;
  record.is_pending = true;
  pending_.push_back(GetRecordIndex(heap_[id]));
  pending_bytes_ += heap_[id].size;
  return true;
}

void StreamUseTracker::DeferUntil(BlockId id, StreamPosition freed) {
  GetRecord(id).streams.push_back(freed);
  GetRecord(id).is_deferred_for_release = true;
  Defer(id, freed);
}

std::size_t StreamUseTracker::CountDeferredForReleaseBytes() const {
  std::size_t bytes = 0;
  for (const std::uint32_t index : pending_) {
    const Record& record = records_[index];
    if (record.is_pending && record.is_deferred_for_release) bytes += heap_[record.id].size;
  }
  return bytes;
}

void StreamUseTracker::RemovePending(BlockId id) {
  GetRecord(id).is_pending = false;
  heap_[id].has_use_record = false;
  pending_bytes_ -= heap_[id].size;
}

void StreamUseTracker::CloseRecord(std::uint32_t index) {
  if (StreamState* bound_stream = records_[index].bound_stream) --bound_stream->reference_count;
  records_[index] = {};
  unused_.push_back(index);
}

void StreamUseTracker::CollectCompleted(
    const std::function<void(BlockId, StreamPosition)>& insert_free_block) {
  const auto has_completed = [this](StreamPosition position) {
    return streams_.HasCompleted(position);
  };
  std::erase_if(pending_, [&](std::uint32_t index) {
    const Record& record = records_[index];
    if (record.is_pending) {
      if (IsRetained(record) || !std::ranges::all_of(record.streams, has_completed)) {
        return false;
      }
      RemovePending(record.id);
      // A completed position's state may have been recycled.
      insert_free_block(record.id, streams_.IsReusableByAnyStream(record.freed) ? StreamPosition{}
                                                                                : record.freed);
    }
    CloseRecord(index);
    return true;
  });
}

std::vector<StreamUseTracker::Pending> StreamUseTracker::ListPending(const StreamState* user,
                                                                     WaitCost max_wait_cost) const {
  std::vector<Pending> list;
  for (const std::uint32_t index : pending_) {
    const Record& record = records_[index];
    if (!record.is_pending || IsRetained(record)) continue;
    Pending pending{record.id, {record.streams.begin(), record.streams.end()}};
    for (const StreamPosition position : pending.positions) {
      pending.wait_cost = std::max(pending.wait_cost, streams_.GetWaitCost(position, user));
    }
    // The host can wait for a private block's other streams, which returns it to its private pool.
    if (user != nullptr || !record.IsPrivate()) {
      pending.positions.push_back(record.freed);
      pending.wait_cost =
          std::max(pending.wait_cost, streams_.GetWaitCostOfFree(record.freed, user));
    }
    if (pending.wait_cost <= max_wait_cost) list.push_back(std::move(pending));
  }
  std::ranges::stable_sort(list, {}, &Pending::wait_cost);
  return list;
}

std::vector<BlockId> StreamUseTracker::ListPendingIds() const {
  std::vector<BlockId> ids;
  for (const std::uint32_t index : pending_) {
    if (records_[index].is_pending) ids.push_back(records_[index].id);
  }
  return ids;
}

bool StreamUseTracker::IsAnyBlockRetainedByGraph() const {
  const auto is_retained = [](const StreamState* stream) {
    return !stream->graph_pool->IsUnreferenced();
  };
  return std::ranges::any_of(records_, &Record::IsRetainedByGraph) ||
         std::ranges::any_of(streams_.ListGraphPoolStreams(), is_retained);
}

}  // namespace millpond::internal
