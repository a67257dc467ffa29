// The modelled time of the driver's memory calls.
#pragma once

#include <cstddef>

#include "bench/emulator/emulator.h"

namespace millpond::emulator {

// Microseconds per call, for one handle or allocation.
struct Prices {
  double create = 0;
  double map = 0;
  double set_access = 0;
  double unmap = 0;
  double release = 0;
  double allocate = 0;  // cuMemAlloc or cuMemHostAlloc.
  double free = 0;
};

Prices GetPrices(PriceTable table, std::size_t bytes, bool is_host);

}  // namespace millpond::emulator
