#include "bindings/preload/fatal_signals.h"

#include <poll.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#include "allocator/platform/process.h"

namespace millpond::preload {
namespace {

constexpr int kHandlerTimeoutMilliseconds = 200;
constexpr int kCallbackTimeoutMilliseconds = 1000;
constexpr int kPollMilliseconds = 5;

sem_t signal_semaphore;
std::atomic<int> received_signal = 0;
std::atomic<bool> has_callback_returned = false;
pid_t installing_process_id = 0;

// Async-signal-safe. Returns whether the callback has returned.
bool WaitForCallback(int timeout_milliseconds) {
  for (int elapsed = 0; elapsed < timeout_milliseconds && !has_callback_returned;
       elapsed += kPollMilliseconds) {
    poll(nullptr, 0, kPollMilliseconds);
  }
  return has_callback_returned;
}

void HandleFatalSignal(int signal_number) {
  struct sigaction current {};
  sigaction(signal_number, nullptr, &current);
  // A handler that the program installed later is chaining to this one, and decides what happens.
  if (current.sa_handler != HandleFatalSignal) return;
  std::signal(signal_number, SIG_DFL);
  if (getpid() == installing_process_id) {
    const int saved_errno = errno;
    received_signal = signal_number;
    sem_post(&signal_semaphore);
    const bool has_returned = WaitForCallback(kHandlerTimeoutMilliseconds);
    errno = saved_errno;
    // This thread may hold a lock that the callback needs. The waiting thread ends the process.
    if (!has_returned) return;
  }
  std::raise(signal_number);
}

}  // namespace

void RunBeforeFatalSignal(void (*callback)()) {
  installing_process_id = getpid();
  sem_init(&signal_semaphore, /*pshared=*/0, 0);
  internal::StartBackgroundThread([callback] {
    while (sem_wait(&signal_semaphore) != 0) {
    }
    internal::StartBackgroundThread([callback] {
      callback();
      has_callback_returned = true;
    });
    WaitForCallback(kCallbackTimeoutMilliseconds);
    // The handler goes first, so that a core dump shows the thread that received the signal.
    poll(nullptr, 0, 2 * kPollMilliseconds);
    kill(getpid(), received_signal);
  });
  for (const int signal_number : {SIGTERM, SIGINT, SIGHUP, SIGABRT}) {
    struct sigaction action {};
    sigaction(signal_number, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = HandleFatalSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal_number, &action, nullptr);
  }
}

}  // namespace millpond::preload
