#include "allocator/pages/page_mapper.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "millpond/error.h"

namespace millpond::internal {
namespace {

// CUDA 12.0's headers lack these enumerators.
constexpr int kFabricHandlesSupported = 128;
constexpr int kFabricHandleType = 8;

bool IsRejection(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED ||
         result == CUDA_ERROR_NOT_PERMITTED;
}

}  // namespace

PageMapper::PageMapper(CUdevice device, Memory memory, MapperStatus& status)
    : memory_(memory), status_(status) {
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  AddPeer(device);
  const bool supported =
      memory == Memory::kDevice &&
      ReadAttribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  std::size_t granularity = 0;
  status_.has_virtual_memory = supported && CheckAllocation(Cuda().MemGetAllocationGranularity(
                                                                &granularity, &properties_,
                                                                CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                                                            "cuMemGetAllocationGranularity");
  if (!status_.has_virtual_memory) return;
  status_.granularity = RoundUp(status_.granularity, granularity);
  properties_.allocFlags.gpuDirectRDMACapable =
      ReadAttribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  if (ReadAttribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0) {
    properties_.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR |
        (ReadAttribute(kFabricHandlesSupported) != 0 ? kFabricHandleType : 0));
  }
}

int PageMapper::ReadAttribute(int attribute) const {
  int value = 0;
  // An older driver does not know every attribute.
  CheckUnless(CUDA_ERROR_INVALID_VALUE,
              Cuda().DeviceGetAttribute(&value, static_cast<CUdevice_attribute>(attribute),
                                        properties_.location.id),
              "cuDeviceGetAttribute");
  return value;
}

std::size_t PageMapper::ReadExportGranularity() {
  if (!status_.has_virtual_memory || properties_.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE) {
    throw Error(ErrorCode::kInvalidArgument,
                "This device cannot export memory by file descriptor. Use Sharing::kIpc.");
  }
  std::size_t granularity = 0;
  Check(Cuda().MemGetAllocationGranularity(&granularity, &properties_,
                                           CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "cuMemGetAllocationGranularity");
  return RoundUp(status_.granularity, granularity);
}

bool PageMapper::CheckAllocation(CUresult result, const char* call) {
  if (result == CUDA_ERROR_NOT_SUPPORTED) {
    status_.has_virtual_memory = false;
    return false;
  }
  return CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, result, call);
}

bool PageMapper::ReserveAddresses(Extent& range, std::size_t alignment) {
  RetryFailedReleases();
  CUdeviceptr address = 0;
  const CUresult result = Cuda().MemAddressReserve(&address, range.size,
                                                   std::max(alignment, status_.granularity), 0, 0);
  // Some platforms return CUDA_ERROR_INVALID_VALUE for a reservation that is too large.
  if (result == CUDA_ERROR_INVALID_VALUE || !CheckAllocation(result, "cuMemAddressReserve"))
    return false;
  range.address = address;
  status_.reserved_address_bytes += range.size;
  return true;
}

void PageMapper::FreeAddresses(Extent range) {
  status_.reserved_address_bytes -= range.size;
  QueueRelease([range] { return Cuda().MemAddressFree(range.address, range.size); });
}

// A fabric handle needs an IMEX channel, which most processes lack, so it is dropped first.
bool PageMapper::DropOneCapability() {
  if ((properties_.requestedHandleTypes & kFabricHandleType) != 0) {
    properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return true;
  }
  return std::exchange(properties_.allocFlags.gpuDirectRDMACapable, 0) != 0 ||
         std::exchange(properties_.requestedHandleTypes, CU_MEM_HANDLE_TYPE_NONE) !=
             CU_MEM_HANDLE_TYPE_NONE;
}

bool PageMapper::CreatePage(Page& page) {
  if (page.category == SizeCategory::kOverflow) {
    return CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, TryCreateHostPage(page), "cuMemCreate");
  }
  RetryFailedReleases();
  CUresult result = CUDA_SUCCESS;
  do {
    ++status_.memory_call_count;
    result = Cuda().MemCreate(&page.handle, page.size, &properties_, 0);
  } while (IsRejection(result) && DropOneCapability());
  if (result != CUDA_SUCCESS) page.handle = 0;
  page.serial = ++last_serial_;
  return CheckAllocation(result, "cuMemCreate");
}

bool PageMapper::CreateExportablePage(Page& page) {
  if (!CreatePage(page)) return false;
  absl::Cleanup destroy_page = [&] { DestroyPage(page); };
  ReadExportGranularity();
  std::move(destroy_page).Cancel();
  return true;
}

bool PageMapper::AllocateSegment(Page& page, std::size_t exact_bytes) {
  RetryFailedReleases();
  ++status_.memory_call_count;
  CUdeviceptr address = 0;
  void* host_pointer = nullptr;
  const bool is_device = memory_ == Memory::kDevice;
  const CUresult result =
      is_device ? Cuda().MemAlloc(&address, exact_bytes)
                : Cuda().MemHostAlloc(&host_pointer, exact_bytes, CU_MEMHOSTALLOC_PORTABLE);
  if (!CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, result, is_device ? "cuMemAlloc" : "cuMemHostAlloc"))
    return false;
  page.address = is_device ? address : reinterpret_cast<Address>(host_pointer);
  page.is_segment = true;
  return true;
}

void PageMapper::DestroyPage(const Page& page) {
  if (!page.is_segment && page.handle == 0) return;
  QueueRelease([this, page] {
    ++status_.memory_call_count;
    if (memory_ != Memory::kDevice)
      return Cuda().MemFreeHost(reinterpret_cast<void*>(page.address));
    return page.is_segment ? Cuda().MemFree(page.address) : Cuda().MemRelease(page.handle);
  });
}

bool PageMapper::MapPages(Address address, std::span<Page* const> pages) {
  const char* failed_call = "";
  CUresult result = TryMapPages(address, pages, failed_call);
  const bool are_own_pages = pages.front()->serial != 0;
  // Under WSL2, the driver reports RDMA support and creates such a page, but cannot set its access.
  if (result == CUDA_ERROR_UNKNOWN && are_own_pages && !has_mapped_own_page_ &&
      properties_.allocFlags.gpuDirectRDMACapable != 0) {
    if (!RecreateWithoutRdma(pages)) return false;
    result = TryMapPages(address, pages, failed_call);
  }
  has_mapped_own_page_ |= are_own_pages && result == CUDA_SUCCESS;
  return CheckAllocation(result, failed_call);
}

// After a failure, a page has a valid handle or 0, so the caller can still destroy it.
bool PageMapper::RecreateWithoutRdma(std::span<Page* const> pages) {
  properties_.allocFlags.gpuDirectRDMACapable = 0;
  for (Page* page : pages) {
    DestroyPage(*page);
    page->handle = 0;
  }
  return std::ranges::all_of(pages, [this](Page* page) { return CreatePage(*page); });
}

CUresult PageMapper::TryMapPages(Address address, std::span<Page* const> pages,
                                 const char*& failed_call) {
  RetryFailedReleases();
  Address end = address;
  std::size_t mapped = 0;
  absl::Cleanup roll_back = [&] {
    while (mapped > 0) {
      const std::size_t size = pages[--mapped]->size;
      end -= size;
      UnmapPage({end, size});
    }
  };
  failed_call = "cuMemMap";
  for (const Page* page : pages) {
    ++status_.memory_call_count;
    if (const CUresult result = Cuda().MemMap(end, page->size, 0, page->handle, 0)) return result;
    end += page->size;
    ++mapped;
  }
  failed_call = "cuMemSetAccess";
  if (const CUresult result = SetAccess({address, end - address})) return result;
  std::move(roll_back).Cancel();
  return CUDA_SUCCESS;
}

CUresult PageMapper::SetAccess(Extent mappings) {
  ++status_.memory_call_count;
  return Cuda().MemSetAccess(mappings.address, mappings.size, access_.data(), access_.size());
}

void PageMapper::AddPeer(CUdevice peer) {
  if (std::ranges::none_of(access_, [&](const auto& entry) { return entry.location.id == peer; })) {
    access_.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, peer}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
}

void PageMapper::UpdateAccess(Extent mapping) { Check(SetAccess(mapping), "cuMemSetAccess"); }

void PageMapper::UnmapPage(Extent mapping) {
  QueueRelease([this, mapping] {
    ++status_.memory_call_count;
    return Cuda().MemUnmap(mapping.address, mapping.size);
  });
}

void PageMapper::QueueRelease(std::function<CUresult()> call) {
  queued_releases_.push_back(std::move(call));
  TryQueuedReleases();
}

CUresult PageMapper::TryQueuedReleases() {
  for (; !queued_releases_.empty(); queued_releases_.pop_front()) {
    if (const CUresult result = queued_releases_.front()(); result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

void PageMapper::RetryFailedReleases() {
  Check(TryQueuedReleases(), "Releasing memory to the driver");
}

}  // namespace millpond::internal
