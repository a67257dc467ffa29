// Identifies the stream behind a handle. The driver reuses handles, and a default stream's handle
// depends on the calling thread.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "allocator/driver/context.h"

namespace millpond::internal {

// Unique for the process's lifetime: the value of cuStreamGetId or, if the flag is set, a number
// that Millpond assigns to a default stream.
using StreamKey = std::pair<std::uint64_t, bool>;

struct StreamIdentity {
  CUstream handle = nullptr;
  bool is_capturing = false;
  StreamKey key{};  // Unset during a capture, which cuStreamGetId would invalidate.
};

inline bool IsDefaultStream(CUstream handle) {
  return handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

// Makes a driver call on a stream, and switches to `context` only if the call needs one.
template <typename Call>
CUresult CallOnStream(const Context& context, CUstream handle, const Call& call) {
  if (!IsDefaultStream(handle)) {
    if (const CUresult result = call(); result != CUDA_ERROR_INVALID_CONTEXT) return result;
  }
  const ContextScope scope(context);
  return call();
}

// Whether work enqueued on the stream now would be captured, or would invalidate a capture.
bool IsCapturing(const Context& context, CUstream handle);

StreamIdentity IdentifyStream(const Context& context, CUstream handle);

StreamKey GetThreadKey();
// Together with the handle, this distinguishes capturing streams.
inline StreamKey GetThreadKeyOf(CUstream handle) {
  return handle == CU_STREAM_PER_THREAD ? GetThreadKey() : StreamKey();
}

// The primary contexts of a pool's streams: its own device's, and other devices'.
class PrimaryContexts {
 public:
  explicit PrimaryContexts(const Context& own) : own_(own) {}

  const Context& GetForDevice(int ordinal);
  // Throws kInvalidArgument if the stream is not in a primary context or a green context.
  const Context& GetForStream(CUstream handle);
  // Returns the pool's context if the thread has no current context.
  const Context& GetForThisThread();

 private:
  const Context& own_;
  std::map<int, Context> others_;
};

}  // namespace millpond::internal
