// The entry point of each baseline allocator's optional shared library.
#pragma once

#include "bench/allocators/allocator.h"
#include "millpond/error.h"

namespace millpond::bench {

[[noreturn]] inline void ThrowOutOfMemory(const std::string& message) {
  throw Error(ErrorCode::kOutOfMemory, message);
}

}  // namespace millpond::bench

// `options` sets only the fields that the entry in kBaselines (allocator.cc) supports.
extern "C" MILLPOND_EXPORT millpond::bench::Allocator* MillpondCreateBaseline(
    std::string_view name, const millpond::Options& options);
