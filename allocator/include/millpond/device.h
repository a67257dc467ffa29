#pragma once

#include "millpond/export.h"

namespace millpond {

/// A GPU, identified by its CUDA device ordinal.
class MILLPOND_EXPORT Device {
 public:
  constexpr explicit Device(int ordinal) : ordinal_(ordinal) {}

  /// Returns the device of the calling thread's current context, or device 0 if there is none.
  static Device Current();

  constexpr int ordinal() const { return ordinal_; }
  friend constexpr bool operator==(Device a, Device b) { return a.ordinal_ == b.ordinal_; }
  friend constexpr bool operator!=(Device a, Device b) { return !(a == b); }

 private:
  int ordinal_;
};

enum class Memory {
  kDevice,
  /// Page-locked host memory, for copies to and from any device. The host may write to a block as
  /// soon as it is allocated, so a freed block is reused only after its queued work has completed.
  /// The default `limit` is half of the host's physical memory.
  kPinnedHost,
};

}  // namespace millpond
