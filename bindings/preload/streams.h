// Tracks the program's streams. Attaching them is safe because every capture and stream destruction
// is interposed.
#pragma once

#include <atomic>
#include <cstdint>

#include "bindings/preload/devices.h"

namespace millpond::preload {

// Incremented whenever a stream or CUmemoryPool handle may have changed meaning. This invalidates
// cached routes.
inline std::atomic<std::uint64_t> routing_epoch = 1;

struct StreamInfo {
  DeviceRecord* record = nullptr;  // Null outside a primary context.
  bool is_capturing = false;
  bool is_cacheable = false;  // Valid until routing_epoch changes.
};
StreamInfo LookUpStream(Stream stream);

inline bool IsDefaultStream(Stream stream) {
  return stream == Stream::Legacy() || stream == Stream::PerThread();
}

void ClearStreams();

}  // namespace millpond::preload
