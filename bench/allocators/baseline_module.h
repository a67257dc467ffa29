#pragma once

#include <string>
#include <string_view>

#include "millpond/error.h"

namespace millpond::bench {

class AllocatorUnavailable final : public Error {
 public:
  AllocatorUnavailable(std::string_view name, const std::string& reason)
      : Error(ErrorCode::kInvalidArgument,
              std::string(name) + " is not available: " + reason + "."),
        reason_(reason) {}
  const std::string& reason() const { return reason_; }

 private:
  std::string reason_;
};

// Returns the dlopen handle of lib<library>_baseline.so. If PyTorch's module was not built with the
// command, it is compiled for the PyTorch that Python can import. Throws AllocatorUnavailable.
void* LoadBaselineModule(std::string_view allocator_name, std::string_view library);

}  // namespace millpond::bench
