#pragma once

#include "bench/emulator/memory.h"
#include "bench/emulator/scheduler.h"

namespace millpond::emulator {

// Detects unsafe memory accesses. It tracks physical bytes and happens-before order, not completion
// order, so the result does not depend on timing.
class RaceDetector {
 public:
  RaceDetector(Memory& memory, const Scheduler& scheduler, ViolationLog& violations)
      : memory_(memory), scheduler_(scheduler), violations_(violations) {}

  void CheckAccess(QueuePosition work, int device, const Kernel& kernel);
  void BeginBlock(Address address, std::size_t bytes);
  void EndBlock(Address address, std::size_t bytes);
  void CheckUnmap(const Mapping& mapping);

 private:
  bool AllHappenBefore(const std::vector<QueuePosition>& positions, QueueId queue) const;
  bool RecordRangeAccess(PhysicalAllocation& physical, std::size_t offset, std::size_t end,
                         QueuePosition work, bool writes);
  bool RecordMappingAccess(Mapping& mapping, QueuePosition work);

  Memory& memory_;
  const Scheduler& scheduler_;
  ViolationLog& violations_;
};

}  // namespace millpond::emulator
