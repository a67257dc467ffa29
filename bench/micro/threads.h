#pragma once

#include "bench/testbed/testbed.h"

namespace millpond::bench {

// Registers two-thread benchmarks for each available allocator.
void RegisterThreadBenchmarks(Testbed& testbed);

}  // namespace millpond::bench
