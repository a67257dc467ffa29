#pragma once

#include <string>

#include "millpond/error.h"

namespace millpond {

[[noreturn]] inline void ThrowInvalidArgument(const std::string& message) {
  throw Error(ErrorCode::kInvalidArgument, message);
}

}  // namespace millpond
