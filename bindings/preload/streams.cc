#include "bindings/preload/streams.h"

#include <map>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "allocator/base/mutex.h"
#include "allocator/driver/context.h"

namespace millpond::preload {
namespace {

using internal::Check;
using internal::Cuda;

struct Attachment {
  DeviceRecord* record;
  Registration registration;
};

using CaptureKey = std::pair<CUstream, std::thread::id>;

struct StreamTable {
  internal::Mutex mutex;
  // Empty while any capture is in progress, since any stream can join it.
  absl::flat_hash_map<CUstream, Attachment> attachments ABSL_GUARDED_BY(mutex);
  std::map<CaptureKey, Registration> captures ABSL_GUARDED_BY(mutex);
};
StreamTable& stream_table = *new StreamTable;

CaptureKey MakeCaptureKey(Stream stream) {
  return {stream.handle(),
          stream == Stream::PerThread() ? std::this_thread::get_id() : std::thread::id()};
}

// cuStreamIsCapturing fails for the legacy stream while a blocking stream is capturing.
bool IsCapturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return !internal::CheckUnless(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                                Cuda().StreamIsCapturing(stream.handle(), &status),
                                "cuStreamIsCapturing") ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

DeviceRecord* FindDeviceByStream(Stream stream) {
  if (IsDefaultStream(stream)) return FindCurrentDevice();
  CUcontext context = nullptr;
  Check(internal::GetStreamContext(stream.handle(), &context), "cuStreamGetCtx");
  return FindDeviceByContext(context);
}

void RemoveCapture(Stream stream) {
  const internal::MutexLock lock(stream_table.mutex);
  stream_table.captures.erase(MakeCaptureKey(stream));
}

}  // namespace

StreamInfo LookUpStream(Stream stream) {
  const internal::MutexLock lock(stream_table.mutex);
  if (const auto found = stream_table.attachments.find(stream.handle());
      found != stream_table.attachments.end()) {
    return {.record = found->second.record, .is_cacheable = true};
  }
  DeviceRecord* record = FindDeviceByStream(stream);
  if (!stream_table.captures.empty()) return {record, IsCapturing(stream)};
  if (record != nullptr && !IsDefaultStream(stream)) {
    stream_table.attachments.try_emplace(stream.handle(),
                                         Attachment{record, record->pool.Attach(stream)});
  }
  return {.record = record, .is_cacheable = record != nullptr};
}

void ClearStreams() {
  const internal::MutexLock lock(stream_table.mutex);
  ++routing_epoch;
  stream_table.attachments.clear();
  stream_table.captures.clear();
}

CUresult DestroyStream(Call& call, CUstream stream) {
  {
    const internal::MutexLock lock(stream_table.mutex);
    if (stream_table.attachments.erase(stream) > 0) ++routing_epoch;
    stream_table.captures.erase({stream, {}});
  }
  return call.Forward();
}

CUresult BeginCapture(Call& call, CUstream stream) {
  const Stream origin = call.ResolveStream(stream);
  if (origin == Stream::Legacy() || IsCapturing(origin)) return call.Forward();
  {
    const internal::MutexLock lock(stream_table.mutex);
    ++routing_epoch;
    stream_table.attachments.clear();
    stream_table.captures.try_emplace(MakeCaptureKey(origin));
  }
  try {
    // AnnounceCapture can wait for another thread's free, so no lock is held.
    DeviceRecord* record = FindDeviceByStream(origin);
    Registration announcement =
        record != nullptr ? record->pool.AnnounceCapture(origin) : Registration();
    const internal::MutexLock lock(stream_table.mutex);
    stream_table.captures[MakeCaptureKey(origin)] = std::move(announcement);
  } catch (const Error&) {
    // The program has already announced the capture, or the driver will reject it.
  }
  if (call.Forward() != CUDA_SUCCESS) {
    RemoveCapture(origin);
  } else if (DeviceRecord* record = FindDeviceByStream(origin)) {
    // A call inside the capture lets the pool follow the graph's lifetime, even if it allocates
    // nothing.
    record->pool.AnnounceCapture(origin).Reset();
  }
  return *call.result;
}

// A failed cuStreamEndCapture may or may not have ended the capture.
CUresult EndCapture(Call& call, CUstream stream, CUgraph* /*graph*/) {
  const Stream origin = call.ResolveStream(stream);
  if (call.Forward() == CUDA_SUCCESS || !IsCapturing(origin)) RemoveCapture(origin);
  return *call.result;
}

}  // namespace millpond::preload
