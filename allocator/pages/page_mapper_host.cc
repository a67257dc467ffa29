// Pages that host memory backs.
#include <algorithm>

#include "allocator/base/errors.h"
#include "allocator/pages/page_mapper.h"

namespace millpond::internal {
namespace {

// CUDA 12.0's headers lack these enumerators.
constexpr int kHostNumaLocationType = 3;
constexpr int kHostNumaIdAttribute = 134;
constexpr int kHostNumaPagesAttribute = 141;

}  // namespace

bool PageMapper::ReportsHostPageSupport() const {
  return status_.has_virtual_memory && ReadAttribute(kHostNumaPagesAttribute) != 0;
}

// Drivers supported such pages before they had an attribute for it, so this creates one.
void PageMapper::RequireHostPageSupport() {
  Page page{{.size = status_.granularity}};
  const CUresult result =
      status_.has_virtual_memory ? TryCreateHostPage(page) : CUDA_ERROR_NOT_SUPPORTED;
  if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE ||
      result == CUDA_ERROR_INVALID_DEVICE) {
    ThrowInvalidArgument(
        "host_overflow needs a pool of device memory, and a driver that can map host-backed pages "
        "(cuMemCreate with CU_MEM_LOCATION_TYPE_HOST_NUMA, since CUDA 12.2). This pool cannot "
        "create one.");
  }
  if (CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, result, "cuMemCreate")) DestroyPage(page);
}

CUresult PageMapper::TryCreateHostPage(Page& page) {
  RetryFailedReleases();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  // The attribute is -1 on a host without NUMA.
  properties.location = {static_cast<CUmemLocationType>(kHostNumaLocationType),
                         std::max(ReadAttribute(kHostNumaIdAttribute), 0)};
  ++status_.memory_call_count;
  return Cuda().MemCreate(&page.handle, page.size, &properties, 0);
}

}  // namespace millpond::internal
