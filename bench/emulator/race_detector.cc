#include "bench/emulator/race_detector.h"

#include <algorithm>

namespace millpond::emulator {
namespace {

using Histories = std::map<std::size_t, PhysicalAllocation::AccessHistory>;

// Splits the history that contains `offset`, and returns the first one at or after `offset`.
Histories::iterator SplitAt(Histories& histories, std::size_t offset) {
  const auto next = histories.lower_bound(offset);
  if (next == histories.begin() || std::prev(next)->second.end <= offset) return next;
  PhysicalAllocation::AccessHistory& lower = std::prev(next)->second;
  const auto upper = histories.emplace_hint(next, offset, lower);
  lower.end = offset;
  return upper;
}

}  // namespace

bool RaceDetector::AllHappenBefore(const std::vector<QueuePosition>& positions,
                                   QueueId queue) const {
  return std::ranges::all_of(
      positions, [&](QueuePosition position) { return scheduler_.HappensBefore(position, queue); });
}

// Returns false if `work` races with an earlier access to [offset, end).
bool RaceDetector::RecordRangeAccess(PhysicalAllocation& physical, std::size_t offset,
                                     std::size_t end, QueuePosition work, bool writes) {
  Histories& histories = physical.histories;
  if (histories.empty()) histories[0].end = physical.size;
  const auto first = SplitAt(histories, offset);
  const auto last = SplitAt(histories, end);
  bool is_ordered = true;
  for (auto it = first; it != last; ++it) {
    PhysicalAllocation::AccessHistory& history = it->second;
    is_ordered = is_ordered && scheduler_.HappensBefore(history.write, work.queue) &&
                 (!writes || AllHappenBefore(history.reads, work.queue));
    if (writes) continue;
    std::erase_if(history.reads,
                  [&](QueuePosition read) { return scheduler_.HappensBefore(read, work.queue); });
    history.reads.push_back(work);
  }
  if (writes) {
    histories.erase(std::next(first), last);
    first->second = {end, work};
  }
  return is_ordered;
}

// Returns false if earlier work may still access the page through another address.
bool RaceDetector::RecordMappingAccess(Mapping& mapping, QueuePosition work) {
  const auto is_observed = [this](QueuePosition position) {
    return scheduler_.IsObservedByHost(position);
  };
  if (const auto queue_entry = std::ranges::find(mapping.work, work.queue, &QueuePosition::queue);
      queue_entry != mapping.work.end()) {
    *queue_entry = work;
  } else {
    std::erase_if(mapping.work, is_observed);
    mapping.work.push_back(work);
  }

  std::vector<PhysicalAllocation::QueueAccess>& queue_accesses = mapping.physical->queue_accesses;
  PhysicalAllocation::QueueAccess* queue_entry = nullptr;
  bool is_ordered = true;
  for (PhysicalAllocation::QueueAccess& access : queue_accesses) {
    const QueuePosition latest_aliased =
        access.address == mapping.address ? access.latest_aliased : access.latest;
    if (access.latest.queue == work.queue) {
      *(queue_entry = &access) = {work, mapping.address, latest_aliased};
    } else if (latest_aliased.count > 0) {
      is_ordered &= scheduler_.HappensBefore(latest_aliased, work.queue);
    }
  }
  if (queue_entry == nullptr) {
    std::erase_if(queue_accesses, [&](const PhysicalAllocation::QueueAccess& access) {
      return is_observed(access.latest);
    });
    queue_accesses.push_back({work, mapping.address});
  }
  return is_ordered;
}

void RaceDetector::CheckAccess(QueuePosition work, int device, const Kernel& kernel) {
  bool is_accessible = true;
  bool is_ordered = true;
  bool is_unaliased = true;
  memory_.ForEachMapping(
      kernel.address, kernel.bytes, [&](Mapping& mapping, std::size_t offset, std::size_t end) {
        is_accessible &= kernel.is_copy || mapping.IsAccessibleTo(device);
        is_ordered &= RecordRangeAccess(*mapping.physical, offset, end, work, kernel.writes);
        is_unaliased &= RecordMappingAccess(mapping, work);
      });
  if (!is_accessible) {
    violations_.Report(ViolationKind::kBadAddress, AsPointer(kernel.address),
                       " is accessed by device ", device, ", which has no access rights");
  } else if (!is_ordered) {
    violations_.Report(ViolationKind::kRace, "two streams access the ", kernel.bytes, " bytes at ",
                       AsPointer(kernel.address), " without synchronization");
  } else if (!is_unaliased) {
    violations_.Report(ViolationKind::kAliasedAccess, "the page at ", AsPointer(kernel.address),
                       " is accessed while pending work may use it through another address");
  }
}

void RaceDetector::BeginBlock(Address address, std::size_t bytes) {
  bool overlaps = false;
  bool is_aliased = false;
  memory_.ForEachMapping(
      address, bytes, [&](Mapping& mapping, std::size_t offset, std::size_t end) {
        auto& ends = mapping.physical->block_ends;
        const auto next = ends.lower_bound(end);
        overlaps |= next != ends.begin() && std::prev(next)->second > offset;
        ends[offset] = end;
        is_aliased |= ++mapping.physical->allocated_block_count > ++mapping.allocated_block_count;
      });
  if (overlaps) {
    violations_.Report(ViolationKind::kOverlap, "the block at ", AsPointer(address),
                       " overlaps an allocated block");
  } else if (is_aliased) {
    violations_.Report(ViolationKind::kAliasedAccess, "the page at ", AsPointer(address),
                       " has allocated blocks at two addresses");
  }
}

void RaceDetector::EndBlock(Address address, std::size_t bytes) {
  memory_.ForEachMapping(address, bytes,
                         [](Mapping& mapping, std::size_t offset, std::size_t /*end*/) {
                           mapping.physical->block_ends.erase(offset);
                           if (mapping.allocated_block_count == 0) return;
                           --mapping.allocated_block_count;
                           --mapping.physical->allocated_block_count;
                         });
}

void RaceDetector::CheckUnmap(const Mapping& mapping) {
  const auto is_observed = [this](QueuePosition position) {
    return scheduler_.IsObservedByHost(position);
  };
  if (mapping.allocated_block_count > 0 || !std::ranges::all_of(mapping.work, is_observed)) {
    violations_.Report(
        ViolationKind::kUnmapInUse, AsPointer(mapping.address), " is unmapped while in use by ",
        mapping.allocated_block_count > 0 ? "an allocated block" : "unsynchronized work");
  }
}

}  // namespace millpond::emulator
