// The pools that SummarizeUsage covers.
#pragma once

#include "millpond/pool.h"

namespace millpond::internal {

void RegisterPool(const Pool& pool, Memory memory);
// Keeps the pool's totals.
void UnregisterPool(const Pool& pool);

}  // namespace millpond::internal
