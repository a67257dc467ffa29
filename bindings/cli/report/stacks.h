// Derives short descriptions from a stack, which has one frame per line, innermost first.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace millpond::bench {

std::vector<absl::string_view> SplitFrames(absl::string_view stack);

// Converts "forward (/long/path/model.py:7)" to "forward (model.py:7)".
std::string RemoveDirectories(absl::string_view frames);

// Summarizes a stack as its innermost frame outside installed packages, followed by the allocating
// frame. For PyTorch's C++ frames, returns the operator.
std::string SummarizeStack(const std::string& stack);

// These return an empty string if the stack is not PyTorch's, or does not show the answer.
// The kind of tensor, such as "parameters" or "activations".
std::string GetTensorKind(absl::string_view stack);
// The torch.nn.Module whose forward pass allocated.
std::string GetModuleName(absl::string_view stack);

}  // namespace millpond::bench
