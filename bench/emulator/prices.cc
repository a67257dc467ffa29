#include "bench/emulator/prices.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace millpond::emulator {
namespace {

constexpr double kBytesPerMebibyte = 1 << 20;
constexpr double kMebibytesPerGibibyte = 1 << 10;

struct PriceRow {
  double mebibytes = 0;
  Prices prices;
};

// Measured with driver 580. Where measurements varied, the price is the midpoint of their range.
constexpr std::array<PriceRow, 6> kH100Rows = {{
    {2, {8, 0.5, 23, 15, 9}},
    {8, {7, 0.5, 21, 14, 11}},
    {32, {8, 0.5, 22, 15, 17}},
    {128, {11, 0.5, 26, 16, 45}},
    {512, {614, 1, 42, 23, 147}},
    {2048, {4000, 2, 90, 38, 590}},
}};
// cuMemAlloc (35) and cuMemFree (30) of 2 MiB, less the virtual memory calls that they replace.
constexpr double kH100AllocateOverhead = 3.5;
constexpr double kH100FreeOverhead = 6;
// Per GiB of host memory.
constexpr Prices kH100HostPrices = {
    .create = 200'000, .release = 19'000, .allocate = 347'000, .free = 87'000};

// Published means for 2 MiB handles, applied to every size.
constexpr Prices kA100Prices = {.create = 193, .map = 1.5, .set_access = 36, .unmap = 26};

// Linear between rows, constant below the first, and along the last segment above the last.
Prices InterpolateH100Prices(double mebibytes) {
  const auto* upper = std::ranges::lower_bound(kH100Rows.begin() + 1, kH100Rows.end() - 1,
                                               mebibytes, {}, &PriceRow::mebibytes);
  const PriceRow& lower = *std::prev(upper);
  const double fraction =
      std::max(0.0, (mebibytes - lower.mebibytes) / (upper->mebibytes - lower.mebibytes));
  Prices prices;
  for (const auto price :
       {&Prices::create, &Prices::map, &Prices::set_access, &Prices::unmap, &Prices::release}) {
    prices.*price = std::lerp(lower.prices.*price, upper->prices.*price, fraction);
  }
  return prices;
}

}  // namespace

Prices GetPrices(PriceTable table, std::size_t bytes, bool is_host) {
  const bool is_h100 = table == PriceTable::kH100;
  const double mebibytes = static_cast<double>(bytes) / kBytesPerMebibyte;
  Prices prices = is_h100 ? InterpolateH100Prices(mebibytes) : kA100Prices;
  prices.allocate =
      prices.create + prices.map + prices.set_access + (is_h100 ? kH100AllocateOverhead : 0);
  prices.free = prices.unmap + prices.release + (is_h100 ? kH100FreeOverhead : 0);
  if (is_host && is_h100) {
    for (const auto price : {&Prices::create, &Prices::release, &Prices::allocate, &Prices::free}) {
      prices.*price = kH100HostPrices.*price * mebibytes / kMebibytesPerGibibyte;
    }
  }
  return prices;
}

}  // namespace millpond::emulator
