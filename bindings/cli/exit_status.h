#pragma once

namespace millpond::cli {

enum ExitStatus { kSuccess = 0, kFailure = 1, kInvalidInput = 2 };

}  // namespace millpond::cli
