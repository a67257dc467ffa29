#include <algorithm>
#include <array>
#include <string>

#include "bindings/c/conversions.h"
#include "millpond/convolutions.h"

namespace millpond::internal {
namespace {

static_assert(MILLPOND_BFLOAT16 == static_cast<int>(DataType::kBfloat16));
static_assert(MILLPOND_CHANNELS_LAST == static_cast<int>(Layout::kChannelsLast));
static_assert(MILLPOND_CONV_BACKWARD_FILTER == static_cast<int>(ConvPass::kBackwardFilter));

template <auto kLastValue>
auto ToEnum(unsigned value, const char* name) {
  if (value > static_cast<unsigned>(kLastValue)) {
    throw Error(ErrorCode::kInvalidArgument,
                std::string(name) + "=" + std::to_string(value) + " is not a value of its enum.");
  }
  return static_cast<decltype(kLastValue)>(value);
}

template <typename CStruct>
const CStruct& RequireInitialized(const CStruct* argument, const char* name) {
  if (RequireNonNull(argument, name).struct_size < sizeof(CStruct)) {
    throw Error(ErrorCode::kInvalidArgument,
                std::string("The argument '") + name +
                    "' has struct_size=" + std::to_string(argument->struct_size) +
                    ". Initialize it with millpond_init_conv_" + name + ".");
  }
  return *argument;
}

ConvShape ToConvShape(const millpond_conv_shape* argument) {
  const millpond_conv_shape& shape = RequireInitialized(argument, "shape");
  return {.batch = shape.batch,
          .in_channels = shape.in_channels,
          .out_channels = shape.out_channels,
          .input = std::to_array(shape.input),
          .filter = std::to_array(shape.filter),
          .padding = std::to_array(shape.padding),
          .stride = std::to_array(shape.stride),
          .dilation = std::to_array(shape.dilation),
          .groups = shape.groups,
          .rank = shape.rank,
          .type = ToEnum<DataType::kBfloat16>(shape.type, "type"),
          .layout = ToEnum<Layout::kChannelsLast>(shape.layout, "layout")};
}

ConvOptions ToConvOptions(const millpond_conv_options* argument) {
  if (argument == nullptr) return {};
  const millpond_conv_options& options = RequireInitialized(argument, "options");
  return {.workspace_cap = options.workspace_cap != MILLPOND_UNSET
                               ? std::optional(options.workspace_cap)
                               : std::nullopt,
          .autotune = options.autotune != 0,
          .deterministic = options.deterministic != 0,
          .cached_shapes = options.cached_shapes};
}

ConvPass ToConvPass(millpond_conv_pass pass) {
  return ToEnum<ConvPass::kBackwardFilter>(pass, "pass");
}

ConvTensors ToConvTensors(const millpond_conv_tensors* argument) {
  const millpond_conv_tensors& tensors = RequireNonNull(argument, "tensors");
  return {tensors.input, tensors.filter, tensors.output};
}

Convolutions& ToConvolutions(millpond_convolutions* convolutions) {
  return RequireNonNull(reinterpret_cast<Convolutions*>(convolutions), "convolutions");
}

}  // namespace
}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

millpond_status millpond_init_conv_shape(millpond_conv_shape* shape, size_t size) {
  return TranslateExceptions([&] {
    const ConvShape defaults;
    millpond_conv_shape c_struct{.struct_size = size,
                                 .batch = defaults.batch,
                                 .in_channels = defaults.in_channels,
                                 .out_channels = defaults.out_channels,
                                 .groups = defaults.groups,
                                 .rank = defaults.rank,
                                 .type = static_cast<millpond_data_type>(defaults.type),
                                 .layout = static_cast<millpond_layout>(defaults.layout)};
    std::ranges::copy(defaults.stride, c_struct.stride);
    std::ranges::copy(defaults.dilation, c_struct.dilation);
    CopyOut(c_struct, RequireNonNull(shape, "shape"), size);
  });
}

millpond_status millpond_init_conv_options(millpond_conv_options* options, size_t size) {
  return TranslateExceptions([&] {
    const ConvOptions defaults;
    CopyOut({size, defaults.workspace_cap.value_or(MILLPOND_UNSET), defaults.autotune,
             defaults.deterministic, defaults.cached_shapes},
            RequireNonNull(options, "options"), size);
  });
}

millpond_status millpond_compute_conv_sizes(const millpond_conv_shape* shape,
                                            millpond_conv_sizes* sizes, size_t size) {
  return TranslateExceptions([&] {
    const ConvShape converted = ToConvShape(shape);
    millpond_conv_sizes c_struct{
        {}, converted.input_bytes(), converted.filter_bytes(), converted.output_bytes()};
    std::ranges::copy(converted.output(), c_struct.output);
    CopyOut(c_struct, RequireNonNull(sizes, "sizes"), size);
  });
}

millpond_status millpond_create_convolutions(millpond_libraries* libraries,
                                             const millpond_conv_options* options,
                                             millpond_convolutions** convolutions) {
  return TranslateExceptions([&] {
    RequireNonNull(convolutions, "convolutions") = nullptr;
    *convolutions = reinterpret_cast<millpond_convolutions*>(
        new Convolutions(ToLibraries(libraries), ToConvOptions(options)));
  });
}

void millpond_destroy_convolutions(millpond_convolutions* convolutions) {
  delete reinterpret_cast<Convolutions*>(convolutions);
}

millpond_status millpond_run_convolution(millpond_convolutions* convolutions,
                                         millpond_conv_pass pass, const millpond_conv_shape* shape,
                                         const millpond_conv_tensors* tensors,
                                         CUstream_st* stream) {
  return TranslateExceptions([&] {
    ToConvolutions(convolutions)
        .Run(ToConvPass(pass), ToConvShape(shape), ToConvTensors(tensors), stream);
  });
}

millpond_status millpond_choose_convolution(millpond_convolutions* convolutions,
                                            millpond_conv_pass pass,
                                            const millpond_conv_shape* shape,
                                            const millpond_conv_tensors* tensors,
                                            CUstream_st* stream, millpond_choice_visitor visitor,
                                            void* context) {
  return TranslateExceptions([&] {
    RequireNonNull(visitor, "visitor");
    const LegacyChoice choice =
        ToConvolutions(convolutions)
            .Choose(ToConvPass(pass), ToConvShape(shape), ToConvTensors(tensors), stream);
    const millpond_legacy_choice c_struct{choice.algorithm, choice.math_type,
                                          choice.workspace.data(), choice.workspace.size()};
    visitor(context, &c_struct);
  });
}

millpond_status millpond_read_conv_statistics(millpond_convolutions* convolutions,
                                              millpond_conv_statistics* statistics, size_t size) {
  return TranslateExceptions([&] {
    const ConvStatistics current = ToConvolutions(convolutions).statistics();
    CopyOut({current.calls, current.fallbacks, current.capped, current.plans_built,
             current.shapes_tuned, current.cached_shapes},
            RequireNonNull(statistics, "statistics"), size);
  });
}
