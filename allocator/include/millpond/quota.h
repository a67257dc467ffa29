#pragma once

#include <cstddef>
#include <optional>

#include "millpond/device.h"
#include "millpond/export.h"

namespace millpond {

/// The bound on a process's memory on one device. It is the `limit` or `fraction` in
/// MILLPOND_OPTIONS, or from `millpond set`, and covers all pools and the libraries' own memory.
struct Quota {
  std::size_t total_bytes = 0;      ///< At most the device's memory.
  std::size_t available_bytes = 0;  ///< The unused part. Cached memory counts as used.
};

/// Returns nullopt, with no CUDA call, if the process has no quota. Otherwise it creates the
/// default pool of `device` if that does not exist.
MILLPOND_EXPORT std::optional<Quota> ReadQuota(Device device);

}  // namespace millpond
