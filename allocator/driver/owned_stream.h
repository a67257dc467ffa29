#pragma once

#include <memory>

#include "allocator/driver/api.h"
#include "allocator/platform/process.h"

namespace millpond::internal {

struct StreamDeleter {
  void operator()(CUstream stream) const {
    if (IsCudaUsable()) Cuda().StreamDestroy(stream);
  }
};

// A stream that Millpond created. Unlike a caller's stream, it is known to be valid.
using OwnedStream = std::unique_ptr<CUstream_st, StreamDeleter>;

// Creates a stream in the current context.
inline OwnedStream CreateStream(CUstream_flags flags) {
  CUstream stream = nullptr;
  Check(Cuda().StreamCreate(&stream, flags), "cuStreamCreate");
  return OwnedStream(stream);
}

}  // namespace millpond::internal
