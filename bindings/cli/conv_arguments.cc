#include "bindings/cli/conv_arguments.h"

#include <algorithm>

#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::cli {
namespace {

bool IsSelected(const std::vector<std::string>& selected_names, std::string_view name) {
  return selected_names.empty() || std::ranges::count(selected_names, name) > 0;
}

}  // namespace

void ConvArguments::AddTo(CLI::App& command) {
  std::vector<std::string> networks(bench::kNetworks.size());
  std::ranges::transform(bench::kNetworks, networks.begin(), &bench::NetworkInfo::name);
  const std::vector<std::string> kinds(bench::kConvKindNames.begin(), bench::kConvKindNames.end());
  for (CLI::Option* option : {
           command.add_option("--network", networks_, "Networks to run [all]")
               ->delimiter(',')
               ->allow_extra_args(false)
               ->check(CLI::IsMember(networks)),
           command.add_option("--workload", kinds_, "Workloads to run [all]")
               ->delimiter(',')
               ->allow_extra_args(false)
               ->check(CLI::IsMember(kinds)),
           command.add_option("--batch", batch_, "Batch size [resnet50: 64, vgg16: 32, unet: 16]")
               ->check(CLI::Range(1, bench::kMaxBatchSize)),
           command
               .add_option("--resolution", resolutions_,
                           "Input side length, a multiple of 32 [128-288]")
               ->delimiter('-')
               ->allow_extra_args(false)
               ->check(CLI::Range(bench::kResolutionStep, bench::kMaxResolution))
               ->type_name("LOW[-HIGH]"),
           command
               .add_option("--workspace-cap", workspace_cap_,
                           "Maximum workspace size of one convolution")
               ->type_name("SIZE"),
           command
               .add_option("--save-trace", trace_output_path_,
                           "Write one workload's allocations to a new file")
               ->type_name("FILE"),
           command.add_flag("--no-largest-batch", should_skip_largest_batch_,
                            "Skip the search for the largest batch size"),
       }) {
    option->group(kGroup);
  }
}

void ConvArguments::FillPlan(BenchPlan& plan) const {
  bench::ConvWorkload workload{};
  if (!resolutions_.empty()) {
    workload.min_resolution = resolutions_.front();
    workload.max_resolution = resolutions_.back();
  }
  if (resolutions_.size() > 2 || workload.min_resolution > workload.max_resolution ||
      (workload.min_resolution | workload.max_resolution) % bench::kResolutionStep != 0) {
    ThrowInvalidArgument(
        "--resolution takes a multiple of 32, or an ascending range of them such as 128-288.");
  }
  if (workspace_cap_) workload.workspace_cap = ParseSize(*workspace_cap_);
  for (const bench::NetworkInfo& network : bench::kNetworks) {
    for (std::size_t kind = 0; kind < bench::kConvKindNames.size(); ++kind) {
      if (!IsSelected(networks_, network.name) ||
          !IsSelected(kinds_, bench::kConvKindNames.at(kind)))
        continue;
      workload.network = network;
      workload.kind = static_cast<bench::ConvKind>(kind);
      workload.batch = batch_.value_or(network.default_batch);
      plan.workloads.push_back(workload);
    }
  }
  if (trace_output_path_ && plan.workloads.size() != 1)
    ThrowInvalidArgument("--save-trace needs one --network and one --workload.");
  plan.trace_output_path = trace_output_path_;
  plan.should_find_largest_batch = !should_skip_largest_batch_;
}

}  // namespace millpond::cli
