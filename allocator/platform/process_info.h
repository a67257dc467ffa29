#pragma once

#include <string>

namespace millpond::internal {

struct ProcessInfo {
  std::string name;
  bool is_stopped = false;        // By a signal.
  bool is_trace_stopped = false;  // By a debugger, or briefly by a tracer such as strace.
};

// Returns the defaults if process `pid` does not exist.
ProcessInfo ReadProcessInfo(int pid);

}  // namespace millpond::internal
