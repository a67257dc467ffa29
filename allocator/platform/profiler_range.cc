#include "allocator/platform/profiler_range.h"

// The toolkit has the header. A partial installation may not, and CMake then reports that.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace millpond::internal {
namespace {

// The first call loads the profiler that NVTX_INJECTION64_PATH names.
nvtxDomainHandle_t GetProfilerDomain() {
  static const auto domain = nvtxDomainCreateA("Millpond");
  return domain;
}

}  // namespace

ProfilerRange::ProfilerRange(const char* name) {
  const nvtxEventAttributes_t attributes{.version = NVTX_VERSION,
                                         .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                         .message = {.ascii = name}};
  nvtxDomainRangePushEx(GetProfilerDomain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(GetProfilerDomain()); }

}  // namespace millpond::internal
#else
millpond::internal::ProfilerRange::ProfilerRange(const char* /*name*/) {}
millpond::internal::ProfilerRange::~ProfilerRange() = default;
#endif
