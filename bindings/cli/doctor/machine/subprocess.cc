#include "bindings/cli/doctor/machine/subprocess.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace millpond::doctor {
namespace {

constexpr const char* kCallKey = "call";
constexpr const char* kExceptionKey = "exception";
constexpr const char* kFinishedKey = "finished";
constexpr off_t kMaxReadBytes = 1 << 20;
constexpr std::size_t kOutputTailBytes = 300;

int CheckSystemCall(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "Cannot start a probe");
  return result;
}

// The descriptor is above 2, because the child replaces 0 to 2 and the caller may have closed them.
int CreateMemoryFile(const char* name) {
  const int first = CheckSystemCall(memfd_create(name, MFD_CLOEXEC));
  const absl::Cleanup close_first = [&] { close(first); };
  return CheckSystemCall(fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

std::string ReadFileTail(int descriptor) {
  const off_t size = lseek(descriptor, 0, SEEK_END);
  const off_t tail_bytes = std::clamp<off_t>(size, 0, kMaxReadBytes);
  std::string text(tail_bytes, '\0');
  text.resize(std::max<ssize_t>(pread(descriptor, text.data(), tail_bytes, size - tail_bytes), 0));
  return text;
}

[[noreturn]] void RunChild(const ProbeWriter& writer, int output,
                           const std::function<void(const ProbeWriter&)>& probe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  try {
    probe(writer);
    writer.WriteRecord(kFinishedKey, "");
  } catch (const std::exception& error) {
    writer.WriteRecord(kExceptionKey, error.what());
  } catch (...) {
    writer.WriteRecord(kExceptionKey, "an unknown exception");
  }
  _exit(0);
}

// Returns a description of how the child terminated.
std::string WaitForChild(pid_t child, Timeout timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      // No waitpid: a process that is blocked in the kernel driver never exits.
      kill(child, SIGKILL);
      return absl::StrCat("did not return within ", timeout.count(), " s");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return WIFSIGNALED(status) ? absl::StrCat("crashed (", strsignal(WTERMSIG(status)), ")")
                             : absl::StrCat("exited with status ", WEXITSTATUS(status));
}

}  // namespace

void ProbeWriter::WriteRecord(Text key, const absl::AlphaNum& value) const {
  const std::string record = absl::StrCat(key, "=", value) + '\0';
  if (write(descriptor_, record.data(), record.size()) < 0) _exit(1);
}

void ProbeWriter::BeginCall(Text call) const { WriteRecord(kCallKey, call); }

std::optional<std::string> ProbeResult::FindValue(const std::string& key) const {
  const auto [first, end] = records.equal_range(key);
  return first != end ? std::optional(std::prev(end)->second) : std::nullopt;
}

std::optional<std::int64_t> ProbeResult::FindNumber(const std::string& key) const {
  std::int64_t number = 0;
  return absl::SimpleAtoi(FindValue(key).value_or(""), &number) ? std::optional(number)
                                                                : std::nullopt;
}

ProbeResult RunInSubprocess(Timeout timeout, const std::function<void(const ProbeWriter&)>& probe) {
  const int records_file = CreateMemoryFile("records");
  const absl::Cleanup close_records = [&] { close(records_file); };
  const int output = CreateMemoryFile("output");
  const absl::Cleanup close_output = [&] { close(output); };
  const pid_t child = CheckSystemCall(fork());
  if (child == 0) RunChild(ProbeWriter(records_file), output, probe);
  const std::string termination = WaitForChild(child, timeout);

  ProbeResult result{.output = ReadFileTail(output)};
  for (const Text record : absl::StrSplit(ReadFileTail(records_file), '\0', absl::SkipEmpty())) {
    result.records.insert(
        std::pair<std::string, std::string>(absl::StrSplit(record, absl::MaxSplits('=', 1))));
  }
  if (const std::optional<std::string> exception = result.FindValue(kExceptionKey)) {
    result.failure = *exception;
  } else if (!result.FindValue(kFinishedKey)) {
    const Text output_text = absl::StripAsciiWhitespace(result.output);
    result.failure = absl::StrCat(
        result.FindValue(kCallKey).value_or("The probe"), " ", termination,
        output_text.empty() ? "" : ", after printing: ",
        output_text.substr(output_text.size() - std::min(output_text.size(), kOutputTailBytes)));
  }
  return result;
}

}  // namespace millpond::doctor
