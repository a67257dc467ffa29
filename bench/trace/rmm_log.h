// The log of RMM's logging_resource_adaptor.
#pragma once

#include "bench/trace/table.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

bool IsRmmHeader(const Table& table);

// The current row of `table` must be the header.
Trace ReadRmmLog(Table& table);

}  // namespace millpond::bench
