#include "bindings/cli/doctor/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "bindings/cli/doctor/log/diagnosis.h"
#include "bindings/cli/doctor/machine/host.h"

namespace millpond::cli {
namespace {

constexpr int kFirstByteTimeoutMilliseconds = 2000;
constexpr const char* kStandardInput = "Standard input";

// A shell closes both ends of a pipeline's pipe. CI runners and ssh keep the write end open without
// writing to it.
bool IsFromPipeline(const struct stat& input) {
  const auto parent_descriptors = doctor::ListDirectory(absl::StrCat("/proc/", getppid(), "/fd"));
  return S_ISFIFO(input.st_mode) && !parent_descriptors.empty() &&
         std::ranges::none_of(parent_descriptors, [&](const std::filesystem::path& file) {
           struct stat other {};
           return stat(file.c_str(), &other) == 0 && other.st_dev == input.st_dev &&
                  other.st_ino == input.st_ino;
         });
}

bool HasLogOnStandardInput() {
  struct stat input {};
  if (fstat(STDIN_FILENO, &input) != 0 || S_ISCHR(input.st_mode)) return false;
  pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&readable, 1, kFirstByteTimeoutMilliseconds) > 0) return true;
  const bool should_wait = IsFromPipeline(input);
  std::cerr << (should_wait ? "millpond: waiting for the log on standard input.\n"
                            : "millpond: no data on standard input, checking this machine instead. "
                              "To wait for a log, pass - as LOG.\n");
  return should_wait;
}

}  // namespace

std::optional<doctor::Report> DiagnoseInput(const std::optional<std::string>& path) {
  if (!path)
    return HasLogOnStandardInput() ? doctor::DiagnoseLog(STDIN_FILENO, kStandardInput)
                                   : std::nullopt;
  const bool is_standard_input = *path == "-";
  const std::string name = is_standard_input ? kStandardInput : *path;
  const int file = is_standard_input ? dup(STDIN_FILENO) : open(path->c_str(), O_RDONLY);
  if (file < 0)
    ThrowInvalidArgument(absl::StrCat("Cannot read ", name, ": ", std::strerror(errno), "."));
  const absl::Cleanup close_file = [file] { close(file); };
  return doctor::DiagnoseLog(file, name)
      .value_or(doctor::Report{
          .notes = {name + " is empty. Errors go to standard error: capture it too, with 2>&1."}});
}

}  // namespace millpond::cli
