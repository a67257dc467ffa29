#pragma once

#include <cstddef>

namespace millpond::internal {

constexpr std::size_t RoundDown(std::size_t bytes, std::size_t unit) { return bytes / unit * unit; }
constexpr std::size_t RoundUp(std::size_t bytes, std::size_t unit) {
  return RoundDown(bytes + unit - 1, unit);
}
constexpr std::size_t SaturatingSubtract(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

}  // namespace millpond::internal
