#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "allocator/libraries/planner.h"
#include "millpond/size.h"

namespace millpond {
namespace {

void RequireValidShape(bool condition, const char* reason) {
  if (!condition)
    throw Error(ErrorCode::kInvalidArgument,
                absl::StrCat("Invalid convolution shape: ", reason, "."));
}

std::size_t GetTensorBytes(const ConvShape& shape, std::size_t tensor_index) {
  const internal::TensorLayout layout = internal::ComputeLayouts(shape).at(tensor_index);
  return layout.extents[0] * layout.strides[0] * (shape.type == DataType::kFloat ? 4 : 2);
}

}  // namespace

ConvShape::Extents ConvShape::output() const {
  RequireValidShape(rank == 2 || rank == 3, "rank must be 2 or 3");
  RequireValidShape(std::min({batch, in_channels, out_channels, groups}) > 0,
                    "batch, in_channels, out_channels and groups must be above 0");
  RequireValidShape(in_channels % groups == 0 && out_channels % groups == 0,
                    "groups must divide in_channels and out_channels");
  Extents extents{};
  for (int i = 0; i < rank; ++i) {
    RequireValidShape(
        std::min({input[i], filter[i], stride[i], dilation[i]}) > 0 && padding[i] >= 0,
        "input, filter, stride and dilation must be above 0, and padding at least 0");
    const std::int64_t max_filter_offset =
        input[i] + 2 * std::int64_t{padding[i]} - (filter[i] - 1) * std::int64_t{dilation[i]} - 1;
    RequireValidShape(max_filter_offset >= 0, "the filter is larger than the padded input");
    RequireValidShape(max_filter_offset < std::numeric_limits<int>::max(),
                      "the padded input is too large");
    extents[i] = static_cast<int>(max_filter_offset / stride[i] + 1);
  }
  return extents;
}

std::size_t ConvShape::input_bytes() const { return GetTensorBytes(*this, 0); }
std::size_t ConvShape::filter_bytes() const { return GetTensorBytes(*this, 1); }
std::size_t ConvShape::output_bytes() const { return GetTensorBytes(*this, 2); }

namespace internal {

std::array<TensorLayout, 3> ComputeLayouts(const ConvShape& shape) {
  const ConvShape::Extents output = shape.output();
  const auto compute_layout = [&](int count, int channels,
                                  const ConvShape::Extents& spatial_extents) {
    TensorLayout layout{{count, channels}, std::vector<std::int64_t>(shape.rank + 2)};
    layout.extents.insert(layout.extents.end(), spatial_extents.begin(),
                          spatial_extents.begin() + shape.rank);
    std::int64_t stride = 1;
    const auto assign_stride = [&](int axis) {
      RequireValidShape(
          layout.extents[axis] <= static_cast<std::int64_t>(kLargestRequest / 4) / stride,
          "a tensor exceeds the maximum allocation size");
      layout.strides[axis] = stride;
      stride *= layout.extents[axis];
    };
    if (shape.layout == Layout::kChannelsLast) assign_stride(1);
    for (int axis = shape.rank + 1; axis > 1; --axis) assign_stride(axis);
    if (shape.layout == Layout::kChannelsFirst) assign_stride(1);
    assign_stride(0);
    return layout;
  };
  return {compute_layout(shape.batch, shape.in_channels, shape.input),
          compute_layout(shape.out_channels, shape.in_channels / shape.groups, shape.filter),
          compute_layout(shape.batch, shape.out_channels, output)};
}

int ToCudnnDataType(DataType type) {
  return type == DataType::kFloat  ? cudnn::DATA_FLOAT
         : type == DataType::kHalf ? cudnn::DATA_HALF
                                   : cudnn::DATA_BFLOAT16;
}

}  // namespace internal
}  // namespace millpond
