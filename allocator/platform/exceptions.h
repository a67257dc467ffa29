#pragma once

#include "millpond/error.h"

namespace millpond::internal {

// Throws a copy of `failure` that handlers for std::bad_alloc also match.
[[noreturn]] void ThrowWithBadAlloc(const OutOfMemory& failure);

}  // namespace millpond::internal
