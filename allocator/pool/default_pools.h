// Access to the default pools for the rest of this layer.
#pragma once

#include <string_view>

#include "absl/functional/function_ref.h"
#include "allocator/pool/pool_impl.h"
#include "millpond/pool.h"

namespace millpond::internal {

// Validates option `text` for every default pool, calls `apply` for each of them, and stores the
// text for those that are created later.
void UpdateDefaultPools(std::string_view text, absl::FunctionRef<void(Pool&, PoolImpl&)> apply);

}  // namespace millpond::internal
