// The common base of the Thrust, CCCL and RMM adapters.
#pragma once

#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>

#include "millpond/pool.h"
#include "millpond/size.h"

namespace millpond {

/// OutOfMemory converted to std::bad_alloc, which users of those libraries catch.
class BadAlloc : public std::bad_alloc {
 public:
  explicit BadAlloc(const OutOfMemory& cause) : message_(cause.what()) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

class ResourceBase {
 public:
  Pool& pool() const { return *pool_; }
  Client client() const { return client_; }

 protected:
  ResourceBase(Pool& pool, Client client) : pool_(&pool), client_(client) {}

  template <typename Allocate>
  static void* AllocateOrThrowBadAlloc(std::size_t alignment, const Allocate& allocate) {
    if (alignment > kAlignment) {
      throw Error(ErrorCode::kInvalidArgument,
                  "alignment=" + std::to_string(alignment) +
                      " is unsupported: blocks are aligned to 512 bytes.");
    }
    try {
      return allocate();
    } catch (const OutOfMemory& error) {
      throw BadAlloc(error);
    }
  }

  /// Calls std::terminate for an invalid pointer. Other errors, such as a sticky CUDA error, are
  /// left for the next allocation to report.
  template <typename Free>
  static void FreeWithoutThrowing(const Free& free) noexcept {  // NOLINT(bugprone-exception-escape)
    try {
      free();
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kInvalidPointer) std::terminate();
    }
  }

 private:
  Pool* pool_;
  Client client_;
};

}  // namespace millpond
