// Virtual memory helpers for device 0. They release nothing, so use them only in short-lived
// programs.
#pragma once

#include "bench/testbed/driver.h"
#include "millpond/size.h"

namespace millpond::bench {

inline constexpr CUmemAllocationProp kPageProperties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                                     .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
inline constexpr CUmemAccessDesc kPageAccess{kPageProperties.location,
                                             CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

inline CUdeviceptr ReserveAddressRange(std::size_t bytes) {
  CUdeviceptr address = 0;
  MILLPOND_CUDA(MemAddressReserve, &address, bytes, 0, 0, 0);
  return address;
}

inline CUmemGenericAllocationHandle CreatePage(std::size_t bytes) {
  CUmemGenericAllocationHandle page = 0;
  MILLPOND_CUDA(MemCreate, &page, bytes, &kPageProperties, 0);
  return page;
}

inline CUdeviceptr MapPage(CUdeviceptr address, std::size_t bytes,
                           CUmemGenericAllocationHandle page) {
  MILLPOND_CUDA(MemMap, address, bytes, 0, page, 0);
  MILLPOND_CUDA(MemSetAccess, address, bytes, &kPageAccess, 1);
  return address;
}

inline CUdeviceptr MapNewPages(std::size_t count, std::size_t bytes) {
  const CUdeviceptr start = ReserveAddressRange(count * bytes);
  for (std::size_t i = 0; i < count; ++i) MapPage(start + i * bytes, bytes, CreatePage(bytes));
  return start;
}

}  // namespace millpond::bench
