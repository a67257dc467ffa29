#pragma once

#include <cstdio>
#include <functional>

namespace millpond::internal {

// Runs `body` in a forked child, which reads no input and writes stdout and stderr to `output`.
// Returns the child's exit status, or 128 plus the signal that ended it. The caller must be
// single-threaded. If it dies, the child gets SIGTERM.
int RunChildProcess(std::FILE* output, const std::function<int()>& body);

}  // namespace millpond::internal
