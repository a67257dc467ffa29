#include "allocator/streams/context_events.h"

#include <utility>

#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

constexpr int kMinContextEventVersion = 12050;
constexpr std::size_t kMaxContextEventCount = 64;

}  // namespace

void ContextEvents::DestroyEvents() {
  if (!IsCudaUsable()) return;
  for (const RecordedEvent& entry : events_) Cuda().EventDestroy(entry.event);
  for (CUevent event : unused_) Cuda().EventDestroy(event);
  events_.clear();
  unused_.clear();
}

bool ContextEvents::AreSupported() {
  static const bool are_supported = GetDriverVersion() >= kMinContextEventVersion;
  return are_supported;
}

void ContextEvents::Record(const Context& context, std::vector<StreamPosition> covered) {
  static const auto record = reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(
      FindCall("cuCtxRecordEvent", kMinContextEventVersion));
  if (unused_.empty()) {
    CUevent created = nullptr;
    Check(Cuda().EventCreate(&created, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    unused_.push_back(created);
  }
  Check(record(context.handle(), unused_.back()), "cuCtxRecordEvent");
  if (events_.size() < kMaxContextEventCount) {
    events_.push_back({unused_.back(), std::move(covered)});
    unused_.pop_back();
  } else {
    // This event covers all that the newest did, so it replaces that one.
    std::swap(events_.back().event, unused_.back());
    events_.back().covered = std::move(covered);
  }
}

std::vector<StreamPosition> ContextEvents::TakeCompleted() {
  std::vector<StreamPosition> covered;
  while (
      !events_.empty() &&
      CheckUnless(CUDA_ERROR_NOT_READY, Cuda().EventQuery(events_.front().event), "cuEventQuery")) {
    covered = std::move(events_.front().covered);
    unused_.push_back(events_.front().event);
    events_.pop_front();
  }
  return covered;
}

}  // namespace millpond::internal
