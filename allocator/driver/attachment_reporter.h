#pragma once

#include <cuda.h>

#include <array>
#include <string>

#include "allocator/platform/process.h"
#include "allocator/platform/shared_library.h"

namespace millpond::internal {

// Reports a pool's attached streams to the emulator, which then detects unannounced captures on
// them. With NVIDIA's driver it is a no-op.
class AttachmentReporter {
 public:
  AttachmentReporter() {
    std::string error;
    if (const auto driver = SharedLibrary::Open(std::array{std::string("libcuda.so.1")}, error))
      set_attached_ = driver->Find<SetAttached>("MillpondEmulatorSetAttached");
  }
  AttachmentReporter(const AttachmentReporter&) = delete;
  AttachmentReporter& operator=(const AttachmentReporter&) = delete;
  ~AttachmentReporter() { ReportAttachment(nullptr, /*is_attached=*/false); }

  // A null `stream` detaches every stream.
  void ReportAttachment(CUstream stream, bool is_attached) const {
    if (set_attached_ != nullptr && IsCudaUsable()) set_attached_(this, stream, is_attached);
  }

 private:
  using SetAttached = void(const void* pool, CUstream stream, bool is_attached);

  SetAttached* set_attached_ = nullptr;
};

}  // namespace millpond::internal
