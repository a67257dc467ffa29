#pragma once

#include <cstdint>

#include "millpond/export.h"

struct CUstream_st;  // The pointee type of cudaStream_t and CUstream.

namespace millpond {

/// A non-owning reference to a CUDA stream. cudaStream_t and CUstream convert to it implicitly.
class Stream {
 public:
  /// A null `handle` means the legacy default stream, or the per-thread default stream if the
  /// calling source file is compiled with `--default-stream per-thread`.
  Stream(CUstream_st* handle,  // NOLINT(google-explicit-constructor)
         bool null_is_per_thread = MILLPOND_NULL_STREAM_IS_PER_THREAD != 0)
      : handle_(handle != nullptr ? handle
                                  : MakeHandle(null_is_per_thread ? kPerThread : kLegacy)) {}

  /// The legacy default stream of the pool's device.
  static Stream Legacy() { return {MakeHandle(kLegacy)}; }
  /// The calling thread's default stream on the pool's device.
  static Stream PerThread() { return {MakeHandle(kPerThread)}; }

  CUstream_st* handle() const { return handle_; }
  friend bool operator==(Stream a, Stream b) { return a.handle_ == b.handle_; }
  friend bool operator!=(Stream a, Stream b) { return !(a == b); }

 private:
  static constexpr std::uintptr_t kLegacy = 1;
  static constexpr std::uintptr_t kPerThread = 2;
  static CUstream_st* MakeHandle(std::uintptr_t value) {
    return reinterpret_cast<CUstream_st*>(value);
  }

  CUstream_st* handle_;
};

}  // namespace millpond
