#include "allocator/platform/process.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/base/causes.h"
#include "millpond/error.h"

namespace millpond::internal {

void ThrowUnusable() {
  throw Error(ErrorCode::kProcessState,
              process_state == ProcessState::kForkedChild
                  ? "CUDA cannot be used in a process forked after CUDA initialization. Start "
                    "workers with spawn or exec, or fork before the first use of the GPU. " +
                        FormatCauseTag(Cause::kForked)
                  : "CUDA cannot be used while the process exits.");
}

void WatchForForkAndExit() {
  pthread_atfork(nullptr, nullptr, [] { process_state = ProcessState::kForkedChild; });
  std::atexit([] { process_state = ProcessState::kExiting; });
}

int GetProcessId() { return getpid(); }

void StartBackgroundThread(std::function<void()> body) {
  sigset_t all_signals;
  sigset_t previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr); };
  std::thread(std::move(body)).detach();
}

std::size_t GetHostMemoryBytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

}  // namespace millpond::internal
