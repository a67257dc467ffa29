// Preloaded by `millpond run --emulate`. If any process had a violation, the command's exit status
// 0 becomes 1. A supervising parent process would change the command's pid and signal delivery.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "bench/emulator/shared_device.h"

namespace millpond::emulator {
namespace {

SharedDevice* command_device = nullptr;
pid_t command_pid = 0;

bool ShouldOverrideStatus(int status) {
  return status == 0 && getpid() == command_pid && command_device->violation_count() > 0;
}

// Async-signal-safe, as _exit must be.
[[noreturn]] void ExitProcess(int status) {
  if (ShouldOverrideStatus(status)) {
    constexpr std::string_view kMessage =
        "millpond: exit status 1, because the emulator reported violations.\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    status = 1;
  }
  for (;;) syscall(SYS_exit_group, status);
}

// Registered before the program starts, so it runs after all of the program's exit handlers. The C
// library's exit does not call _exit by its symbol.
void HandleExit(int status, void* /*argument*/) {
  if (!ShouldOverrideStatus(status)) return;
  std::fflush(nullptr);
  ExitProcess(status);
}

__attribute__((constructor)) void InstallExitHandler() {
  if (!SharedDevice::IsCreator()) return;
  Config config;
  command_device = SharedDevice::Open(config).release();
  if (command_device == nullptr) return;
  command_pid = getpid();
  on_exit(HandleExit, nullptr);
}

}  // namespace
}  // namespace millpond::emulator

// Shells and Python's os._exit skip the exit handlers.
extern "C" void _exit(int status) { millpond::emulator::ExitProcess(status); }
extern "C" void _Exit(int status) noexcept { millpond::emulator::ExitProcess(status); }
