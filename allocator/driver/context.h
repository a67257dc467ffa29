#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "allocator/driver/api.h"
#include "allocator/driver/nvml.h"
#include "allocator/driver/nvml_process.h"

namespace millpond::internal {

// Retains one device's primary context, which the CUDA runtime also uses.
class Context {
 public:
  struct Memory {
    std::size_t free = 0;
    std::size_t total = 0;
  };

  // Throws kInvalidArgument if there is no such device.
  explicit Context(int ordinal);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  CUdevice device() const { return device_; }
  CUcontext handle() const { return handle_; }

  // Calls cuMemGetInfo. Requires a ContextScope.
  static Memory ReadMemory();

  // Unlike the ordinal, the UUID is the same in every process. Each MIG instance has its own.
  std::array<char, 16> ReadUuid() const;

  // Returns this process's total memory on the device, or nullopt if NVML does not report it.
  std::optional<std::size_t> ReadProcessBytes() const;
  std::optional<std::vector<GpuProcess>> ListProcesses() const;

 private:
  std::string ReadBusId() const;

  CUdevice device_ = 0;
  CUcontext handle_ = nullptr;
  mutable NvmlProcess nvml_process_;
};

// Like cuStreamGetCtx, but returns the primary context for a stream of a green context. The primary
// context's memory, events and synchronization cover such a stream.
CUresult GetStreamContext(CUstream stream, CUcontext* context);

// Makes a context current for a scope, and then restores the caller's.
class ContextScope {
 public:
  explicit ContextScope(const Context& context) : ContextScope(context.handle()) {}
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUcontext previous_ = nullptr;
  bool has_switched_ = false;
};

// A ContextScope that also sets the thread's capture mode to relaxed, so that a graph capture on
// another stream does not prohibit calls such as cuMemAlloc.
class DriverScope {
 public:
  explicit DriverScope(const Context& context);
  DriverScope(const DriverScope&) = delete;
  DriverScope& operator=(const DriverScope&) = delete;
  ~DriverScope();

 private:
  ContextScope context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace millpond::internal
