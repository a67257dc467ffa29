// The process's quota: `limit` and `fraction` from MILLPOND_OPTIONS, until `millpond set` changes
// them. A pool's own options can only lower its share.
#pragma once

#include <string_view>

#include "allocator/policy/memory_budget.h"

namespace millpond::internal {

// Reads MILLPOND_OPTIONS on the first call. Throws kInvalidArgument if that is invalid.
QuotaOptions GetProcessQuota();
// Reads MILLPOND_OPTIONS again, since a program may set it just before it creates a pool.
void ReloadProcessQuota();
// Applies the `limit` and `fraction` in option `text`. Later reloads do nothing.
void UpdateProcessQuota(std::string_view text);

}  // namespace millpond::internal
