#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace millpond::bench {

// A value over a trace's rows, downsampled to at most kMaxPointCount points so that the page's size
// is bounded. It ends at the last recorded row.
class Series {
 public:
  static constexpr std::size_t kMaxPointCount = 1000;
  static std::size_t GetRowsPerPoint(std::size_t row_count) {
    return (row_count + kMaxPointCount - 1) / kMaxPointCount;
  }

  Series() = default;
  explicit Series(std::size_t row_count) : rows_per_point_(GetRowsPerPoint(row_count)) {}

  // Keeps each point's maximum, which preserves spikes.
  void UpdateMax(std::size_t row, std::size_t value) {
    GetPoint(row) = std::max(GetPoint(row), value);
  }
  void AddValue(std::size_t row, std::size_t value) { GetPoint(row) += value; }

  const std::vector<std::size_t>& points() const { return points_; }

 private:
  std::size_t& GetPoint(std::size_t row) {
    const std::size_t point = row / rows_per_point_;
    if (point >= points_.size()) points_.resize(point + 1);
    return points_[point];
  }

  std::size_t rows_per_point_ = 1;
  std::vector<std::size_t> points_;
};

}  // namespace millpond::bench
