#include "bench/testbed/testbed.h"

#include <array>

#include "absl/cleanup/cleanup.h"

namespace millpond::bench {

auto Testbed::SuspendCounting() {
  return absl::Cleanup([this, was_counted = set_counting_(false)] { set_counting_(was_counted); });
}

void Testbed::DestroyEvents() {
  for (CUevent event : std::exchange(events_, {})) Driver().EventDestroy(event);
  free_events_.clear();
}

Testbed::~Testbed() {
  DestroyEvents();
  for (CUstream stream : streams_) Driver().StreamDestroy(stream);
}

std::string Testbed::GetDeviceName() {
  std::array<char, 256> name{};
  MILLPOND_CUDA(DeviceGetName, name.data(), name.size(), 0);
  return name.data();
}

CUstream Testbed::AddStream() {
  const auto uncounted = SuspendCounting();
  CUstream stream = nullptr;
  MILLPOND_CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return streams_.emplace_back(stream);
}

std::vector<CUstream> Testbed::AddStreams(std::size_t count) {
  std::vector<CUstream> streams(count);
  for (CUstream& stream : streams) stream = AddStream();
  return streams;
}

CUevent Testbed::RecordEvent(CUstream stream) {
  const auto uncounted = SuspendCounting();
  const std::lock_guard lock(events_mutex_);
  CUevent event = nullptr;
  if (free_events_.empty()) {
    MILLPOND_CUDA(EventCreate, &event, CU_EVENT_DISABLE_TIMING);
    events_.push_back(event);
  } else {
    event = free_events_.back();
    free_events_.pop_back();
  }
  MILLPOND_CUDA(EventRecord, event, stream);
  return event;
}

void Testbed::WaitEvent(CUstream stream, CUevent event) {
  const auto uncounted = SuspendCounting();
  MILLPOND_CUDA(StreamWaitEvent, stream, event, 0);
}

void Testbed::RecycleEvent(CUevent event) {
  const std::lock_guard lock(events_mutex_);
  free_events_.push_back(event);
}

void Testbed::OrderStreams(CUstream earlier, CUstream later) {
  CUevent event = RecordEvent(earlier);
  WaitEvent(later, event);
  RecycleEvent(event);
}

void Testbed::Synchronize() {
  const auto uncounted = SuspendCounting();
  internal::Check(Driver().CtxSynchronize(), "cuCtxSynchronize");
}

Block Testbed::BeginBlock(void* pointer, std::size_t bytes, CUstream stream) {
  const Block block{pointer, bytes, static_cast<std::uint8_t>(++block_count_ % 255 + 1)};
  WriteBlock(block, stream);
  return block;
}

}  // namespace millpond::bench
