#include "bindings/cli/report/stacks.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "bench/trace/profile_stacks.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxSummaryLength = 300;

bool ContainsAnyOf(absl::string_view text, std::initializer_list<absl::string_view> needles) {
  return std::ranges::any_of(
      needles, [&](absl::string_view needle) { return absl::StrContains(text, needle); });
}

// A profile's paths are relative to the package directory.
bool IsLibraryFrame(absl::string_view frame) {
  return ContainsAnyOf(frame, {"site-packages", "dist-packages", " (torch/",
                               "aten::", kModuleFramePrefix, "Optimizer.step#"});
}

bool IsInModulePackage(absl::string_view frame) {
  return ContainsAnyOf(frame, {"torch/nn/modules/", R"(torch\nn\modules\)"});
}

bool IsModuleCall(absl::string_view frame) {
  return absl::StartsWith(frame, "_call_impl (") && IsInModulePackage(frame);
}

// Optimizers create their state before the update functions run, except SGD, which clones it there.
bool IsOptimizerTemporary(absl::string_view stack) {
  if (absl::StartsWith(stack, "aten::")) {
    return !ContainsAnyOf(stack.substr(0, stack.find('\n')), {"zeros", "full", "clone"});
  }
  return ContainsAnyOf(stack, {"_multi_tensor_", "_single_tensor_"}) &&
         !absl::StrContains(stack, "_tensor_sgd");
}

// Returns the "model.py:7" of "forward (/path/model.py:7)".
std::string GetSourceLocation(absl::string_view frame) {
  frame = absl::StripSuffix(frame, ")");
  return std::string(frame.substr(frame.find_last_of("(/\\") + 1, kMaxSummaryLength));
}

}  // namespace

std::vector<absl::string_view> SplitFrames(absl::string_view stack) {
  return absl::StrSplit(stack, '\n');
}

std::string RemoveDirectories(absl::string_view frames) {
  std::string result;
  for (std::size_t open = frames.find(" ("); open != absl::string_view::npos;
       open = frames.find(" (")) {
    absl::StrAppend(&result, frames.substr(0, open + 2));
    frames.remove_prefix(open + 2);
    // If there is no separator, npos + 1 wraps to 0.
    frames.remove_prefix(frames.substr(0, frames.find_first_of("()")).find_last_of("/\\") + 1);
  }
  return absl::StrCat(result, frames);
}

std::string SummarizeStack(const std::string& stack) {
  const std::vector<absl::string_view> frames = SplitFrames(stack);
  // Backward passes run on threads that have no Python frames.
  const auto operator_frame =
      std::find_if(frames.rbegin(), frames.rend(), [](absl::string_view frame) {
        return absl::StartsWith(frame, "at::_ops::") ||
               (absl::StartsWith(frame, "torch::autograd::") &&
                absl::StrContains(frame, "::apply("));
      });
  if (operator_frame != frames.rend())
    return std::string(
        operator_frame->substr(0, std::min(operator_frame->find('('), kMaxSummaryLength)));
  const auto user_frame = std::ranges::find_if_not(frames, IsLibraryFrame);
  const absl::string_view innermost = frames.front().substr(0, kMaxSummaryLength);
  if (user_frame == frames.begin() || user_frame == frames.end()) return std::string(innermost);
  return absl::StrCat(user_frame->substr(0, kMaxSummaryLength), " → ", innermost);
}

// The innermost match applies: an optimizer's closure and a checkpointed backward pass both run
// forward passes.
std::string GetTensorKind(absl::string_view stack) {
  for (const absl::string_view frame : absl::StrSplit(stack, '\n')) {
    if (absl::StartsWith(frame, "at::cuda::") && absl::StrContains(frame, "Workspace"))
      return "library workspaces";
    const bool is_initializer =
        absl::StartsWith(frame, "_apply (") || absl::StartsWith(frame, "__init__ (");
    if ((is_initializer && IsInModulePackage(frame)) ||
        absl::StartsWith(frame, "from_pretrained ("))
      return "parameters";
    if (IsModuleCall(frame) || absl::StartsWith(frame, kModuleFramePrefix)) return "activations";
    if (ContainsAnyOf(frame, {"autograd::Engine::", "autograd::engine::", "_engine_run_backward (",
                              "_make_grads ("}))
      return "gradients";
    if (ContainsAnyOf(frame, {"torch/optim/", R"(torch\optim\)", "Optimizer.step#"}))
      return IsOptimizerTemporary(stack) ? "optimizer temporaries" : "optimizer state";
  }
  return "";
}

std::string GetModuleName(absl::string_view stack) {
  const std::vector<absl::string_view> frames = SplitFrames(stack);
  std::vector<absl::string_view> path;
  for (absl::string_view frame : frames) {
    if (absl::ConsumePrefix(&frame, kModuleFramePrefix)) path.push_back(frame);
  }
  if (!path.empty()) return absl::StrJoin(path.rbegin(), path.rend(), "/");

  const auto call = std::ranges::find_if(frames, IsModuleCall);
  if (call == frames.end()) return "";
  // Hooks add frames between _call_impl and forward.
  const auto forward =
      std::find_if(std::make_reverse_iterator(call), frames.rend(),
                   [](absl::string_view frame) { return absl::StartsWith(frame, "forward ("); });
  if (forward == frames.rend()) return "";
  const std::string location = GetSourceLocation(*forward);
  const std::string file = location.substr(0, location.rfind(':'));
  const auto caller = std::find_if_not(call, frames.end(), IsInModulePackage);
  return caller == frames.end() ? file
                                : absl::StrCat(file, ", called at ", GetSourceLocation(*caller));
}

}  // namespace millpond::bench
