#include "allocator/platform/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>

namespace millpond::internal {

int RunChildProcess(std::FILE* output, const std::function<int()>& body) {
  constexpr int kSignalStatusBase = 128;
  constexpr int kCannotRunStatus = 126;
  std::fflush(nullptr);
  // An inherited SIG_IGN would discard the exit status.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(fileno(output), STDOUT_FILENO);
    dup2(fileno(output), STDERR_FILENO);
    try {
      _exit(body());
    } catch (const std::exception& error) {
      std::fprintf(stderr, "millpond: %s\n", error.what());
      _exit(kCannotRunStatus);
    }
  }
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0) {
    throw std::system_error(errno, std::generic_category(), "Cannot run a child process");
  }
  return WIFSIGNALED(status) ? kSignalStatusBase + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace millpond::internal
