// Driver functions that tests and benchmarks call in addition to those in DriverApi.
#pragma once

#include "allocator/driver/api.h"

#define MILLPOND_PROGRAM_CALLS(X)      \
  X(DeviceGetName, 2000)               \
  X(StreamCreate, 2000)                \
  X(StreamDestroy, 4000)               \
  X(StreamBeginCapture, 10010)         \
  X(StreamEndCapture, 10000)           \
  X(GraphInstantiateWithFlags, 11040)  \
  X(GraphLaunch, 10000)                \
  X(GraphDestroy, 10000)               \
  X(GraphExecDestroy, 10000)           \
  X(ModuleLoadData, 2000)              \
  X(ModuleGetFunction, 2000)           \
  X(ModuleUnload, 2000)                \
  X(LaunchKernel, 4000)                \
  X(MemGetAddressRange, 3020)          \
  X(PointerGetAttribute, 4000)         \
  X(IpcGetMemHandle, 4010)             \
  X(MemRetainAllocationHandle, 11000)  \
  X(MemExportToShareableHandle, 10020) \
  X(MemsetD8Async, 3020)

// Calls the driver, and throws if it fails.
#define MILLPOND_CUDA(name, ...) \
  ::millpond::internal::Check(::millpond::bench::Driver().name(__VA_ARGS__), "cu" #name)

namespace millpond::bench {

struct ProgramApi : internal::DriverApi {
  MILLPOND_PROGRAM_CALLS(MILLPOND_DECLARE_CALL)
};

inline const ProgramApi& Driver() {
  static const ProgramApi loaded = [] {
    ProgramApi api{internal::Cuda()};
    MILLPOND_PROGRAM_CALLS(MILLPOND_LOAD_CALL)
    return api;
  }();
  return loaded;
}

inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace millpond::bench
