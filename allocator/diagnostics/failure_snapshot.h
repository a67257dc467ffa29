#pragma once

#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "allocator/base/callback_list.h"
#include "millpond/error.h"
#include "millpond/snapshot.h"

namespace millpond::internal {

struct StackQuery {
  const void* block = nullptr;
  std::string stack{};
};
using StackProviders = CallbackList<std::function<void(StackQuery*)>>;
StackProviders& GetStackProviders();

// A snapshot with no failure, whose "explanation" is empty. It has no call stacks, since a stack
// provider may wait for a lock of the job, such as the GIL.
std::string FormatLiveSnapshot(const Snapshot& snapshot, Device device, std::size_t total_bytes);

// Writes the result of `get_snapshot` to `path`, unless that is empty or `pool` has just failed in
// the same state. Call it with no lock held. Errors go to stderr, so that they do not hide
// `failure`.
void SaveFailureSnapshot(const std::string& path, const OutOfMemory& failure, const void* pool,
                         absl::FunctionRef<Snapshot()> get_snapshot) noexcept;

}  // namespace millpond::internal
