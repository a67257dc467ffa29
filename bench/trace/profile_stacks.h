#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "bench/trace/profile_events.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// A profile has a frame with this prefix for each call of a torch.nn.Module.
inline constexpr Text kModuleFramePrefix = "nn.Module: ";

// Reconstructs stacks from a profile's scopes: the time intervals of functions, modules,
// annotations and operators. The stack of a backward node ends with the modules of its forward
// operator.
class ProfileStacks {
 public:
  explicit ProfileStacks(TraceBuilder& builder) : builder_(builder) {}

  std::size_t GetThreadIndex(const ProfileEvent& event);
  // Ignores an event that is not a scope.
  void AddScope(const ProfileEvent& event);
  // Call this once, after the last AddScope.
  void IndexScopes();
  // For each thread, `time` must not decrease.
  std::uint32_t InternStack(std::size_t thread_index, double time);

 private:
  struct Scope {
    double start_time;
    double end_time;
    std::optional<std::int64_t> sequence_number;
    std::uint32_t name;
    bool is_operator;
  };
  struct Thread {
    // Returns the scopes that contain `time`, innermost first.
    std::vector<const Scope*> AdvanceTo(double time);

    std::vector<Scope> scopes;
    std::vector<const Scope*> open_scopes;
    std::size_t next_index = 0;
  };
  struct ForwardOperator {
    const Thread* thread = nullptr;
    std::vector<std::uint32_t> modules;
  };

  TraceBuilder& builder_;
  absl::flat_hash_map<std::string, std::size_t> thread_indices_;
  std::vector<Thread> threads_;
  absl::flat_hash_map<std::int64_t, ForwardOperator> forward_operators_;  // By sequence number.
};

}  // namespace millpond::bench
