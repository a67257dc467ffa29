#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace millpond {

/// What Pool::Suspend does with the blocks of one tag.
enum class SuspendAction {
  kKeep,     ///< Copies their contents to host memory, and releases their pages.
  kDiscard,  ///< Releases their pages. Their contents are undefined after Pool::Resume.
  kLeave,    ///< Leaves them as they are.
};

struct SuspendOptions {
  /// By tag. The empty string selects the untagged blocks.
  std::map<std::string, SuspendAction> actions{};
  /// For the untagged blocks and the tags that `actions` omits.
  SuspendAction default_action = SuspendAction::kKeep;
};

struct SuspendResult {
  std::size_t released_bytes = 0;  ///< Device memory that the pool returned to the driver.
  std::size_t copied_bytes = 0;    ///< Copied to host memory.
  /// Device memory that stays because it holds exported or shareable blocks.
  std::size_t shared_bytes = 0;
};

struct ResumeOptions {
  /// The tags to resume, with the empty string for the untagged blocks. The default is all.
  std::optional<std::vector<std::string>> tags = std::nullopt;
  /// Keeps the host memory and pins it, so that later cycles copy at the speed of the link. A
  /// Resume with default options frees all of it.
  bool retain_host_memory = false;
};

}  // namespace millpond
