// Process state, identity and threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

namespace millpond::internal {

enum class ProcessState { kRunning, kForkedChild, kExiting };

inline std::atomic<ProcessState> process_state = ProcessState::kRunning;

// False in a child forked after driver initialization, where an inherited lock may never be
// released, and after Millpond's exit handler has run.
inline bool IsCudaUsable() {
  return process_state.load(std::memory_order_relaxed) == ProcessState::kRunning;
}

[[noreturn]] void ThrowUnusable();

// Throws kProcessState unless CUDA is usable.
inline void RequireUsableCuda() {
  if (!IsCudaUsable()) ThrowUnusable();
}

// Registers the fork and exit handlers. Call it immediately after cuInit, so that the exit handler
// runs before the driver's.
void WatchForForkAndExit();

int GetProcessId();

// Runs `body` on a detached thread that has all signals blocked.
void StartBackgroundThread(std::function<void()> body);

std::size_t GetHostMemoryBytes();

}  // namespace millpond::internal
