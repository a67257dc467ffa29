#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "millpond/export.h"

namespace millpond {

/// A label for the framework or library that allocates a block. Pool::clients() reports usage by
/// label.
class MILLPOND_EXPORT Client {
 public:
  /// No client: the block is not attributed.
  Client() = default;
  /// Equal names give equal clients for the lifetime of the process. Throws kInvalidArgument if
  /// `name` is empty, or if 65,535 clients exist already.
  explicit Client(std::string_view name);

  /// Empty for a default-constructed client. Null-terminated, and valid until the process exits.
  std::string_view name() const;
  std::uint16_t number() const { return number_; }
  /// The inverse of number(). Throws kInvalidArgument if no client has that number.
  static Client FromNumber(std::size_t number);

  explicit operator bool() const { return number_ != 0; }
  friend bool operator==(Client a, Client b) { return a.number_ == b.number_; }
  friend bool operator!=(Client a, Client b) { return !(a == b); }

 private:
  std::uint16_t number_ = 0;
};

struct ClientUsage {
  Client client;
  std::size_t live_bytes = 0;
  std::size_t peak_live_bytes = 0;
  std::uint64_t allocations = 0;
};

/// While `is_enabled` is true for the calling thread, `millpond run` forwards that thread's
/// cudaMalloc calls to the driver instead of a pool. Returns the previous value.
MILLPOND_EXPORT bool WantPlainAllocations(bool is_enabled);
/// Returns the calling thread's value.
MILLPOND_EXPORT bool WantsPlainAllocations();

}  // namespace millpond
