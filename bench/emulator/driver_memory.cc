// The emulated driver's memory management functions.
#include <algorithm>

#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

void RequireVirtualMemory(CallScope& call) {
  Require(call->config.virtual_memory == VirtualMemory::kSupported, CUDA_ERROR_NOT_SUPPORTED);
}

// Skipped during a capture, because PyTorch's expandable segments grow while capturing.
void SynchronizeIfMappingBlocks(CallScope& call, int device, const char* name) {
  if (call->config.mapping_blocks && !call->streams.IsAnyCapturing())
    call.SynchronizeDevice(device, name);
}

// The device of a new handle, or kHost. The host has one NUMA node.
int GetHandleDevice(CallScope& call, const CUmemAllocationProp& properties) {
  const auto [type, id] = properties.location;
  if (type == CU_MEM_LOCATION_TYPE_DEVICE) {
    const CUresult sticky_error = call->memory.GetDevice(id).sticky_error;
    Require(sticky_error == CUDA_SUCCESS, sticky_error);
    return id;
  }
  Require(call->config.supports_host_pages);
  Require(type == CU_MEM_LOCATION_TYPE_HOST ? properties.requestedHandleTypes == 0
                                            : type == CU_MEM_LOCATION_TYPE_HOST_NUMA && id == 0);
  return kHost;
}

void RequireSupportedFeatures(const Config& config, const CUmemAllocationProp& properties) {
  Require(properties.allocFlags.gpuDirectRDMACapable == 0 ||
          config.gpu_direct_rdma != GpuDirectRdma::kUnsupported);
  if ((properties.requestedHandleTypes & kFabricHandleType) == 0) return;
  Require(config.fabric_handles != FabricHandles::kUnsupported, CUDA_ERROR_NOT_SUPPORTED);
  Require(config.fabric_handles != FabricHandles::kNoImexChannel, CUDA_ERROR_NOT_PERMITTED);
}

}  // namespace

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return RunDriverCall([&](CallScope& call) {
    *free = call->memory.GetFreeBytes(call.device());
    *total = call->config.capacity;
  });
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::allocate);
    call.RequireAllowedDuringCapture("cuMemAlloc");
    *dptr = call->memory.Allocate(call.device(), bytesize);
    memory_call.AddHandle(*call->memory.FindAllocation(*dptr).physical);
  });
}

CUresult cuMemAllocPitch(CUdeviceptr* dptr, size_t* pPitch, size_t WidthInBytes, size_t Height,
                         unsigned int /*ElementSizeBytes*/) {
  *pPitch = (WidthInBytes + 511) / 512 * 512;
  return cuMemAlloc(dptr, *pPitch * Height);
}

// Managed memory can reside on the host, so it is not charged to the device.
CUresult cuMemAllocManaged(CUdeviceptr* dptr, size_t bytesize, unsigned int /*flags*/) {
  return RunDriverCall([&](CallScope& call) {
    call.RequireAllowedDuringCapture("cuMemAllocManaged");
    *dptr =
        call->memory.MapAllocation(call->memory.CreateUncharged(call.device(), bytesize), bytesize);
  });
}

// cuda.h says that cuMemFree may synchronize. On hardware it does, and programs rely on that.
CUresult cuMemFree(CUdeviceptr dptr) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::free);
    call.device();
    call.SynchronizeDevice(call->memory.FindAllocation(dptr).physical->device, "cuMemFree");
    Mapping& mapping = call->memory.FindAllocation(dptr);
    memory_call.AddHandle(*mapping.physical);
    call->race_detector.CheckUnmap(mapping);
    call->memory.Remove(mapping);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return RunDriverCall([&](CallScope& call) {
    Require(call->config.virtual_memory != VirtualMemory::kUnsupported, CUDA_ERROR_NOT_SUPPORTED);
    *granularity = kGranularity;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags) {
  return RunDriverCall([&](CallScope& call) {
    Require(call->config.virtual_memory != VirtualMemory::kUnsupported, CUDA_ERROR_NOT_SUPPORTED);
    Require(flags == 0);
    *ptr = call->memory.Reserve(size, alignment);
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return RunDriverCall([&](CallScope& call) { call->memory.FreeReservation(ptr, size); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::create);
    RequireVirtualMemory(call);
    call.RequireAllowedDuringCapture("cuMemCreate");
    Require(flags == 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    RequireSupportedFeatures(call->config, *prop);
    *handle = call->memory.Create(GetHandleDevice(call, *prop), size, *prop);
    memory_call.AddHandle(*call->memory.GetAllocation(*handle));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::release);
    memory_call.AddHandle(*call->memory.GetAllocation(handle));
    call->memory.Release(handle);
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return RunDriverCall([&](CallScope& call) {
    MemoryCall memory_call(call, &Prices::map);
    RequireVirtualMemory(call);
    Require(flags == 0);
    call->memory.Map(ptr, size, offset, handle);
    memory_call.AddHandle(*call->memory.GetAllocation(handle));
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return RunDriverCall([&](CallScope& call) {
    call.RequireAllowedDuringCapture("cuMemSetAccess");
    // No current context is required: PyTorch 2.11 calls this before it creates one.
    const int device =
        this_thread.device >= 0 ? call.device() : call->memory.GetMapping(ptr).physical->device;
    SynchronizeIfMappingBlocks(call, device, "cuMemSetAccess");
    const std::vector<Mapping*> mappings = call->memory.FindMappings(ptr, size, "cuMemSetAccess");
    MemoryCall memory_call(call, &Prices::set_access);
    for (Mapping* mapping : mappings) {
      memory_call.AddHandle(*mapping->physical);
      Require(mapping->physical->properties.allocFlags.gpuDirectRDMACapable == 0 ||
                  call->config.gpu_direct_rdma != GpuDirectRdma::kFailsAtSetAccess,
              CUDA_ERROR_UNKNOWN);
      const int owner = mapping->physical->device;
      for (const CUmemAccessDesc& access : std::span(desc, count)) {
        // The host cannot dereference an emulated address.
        Require(access.location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
        Require(access.location.id == owner || owner == kHost || call->config.supports_peer_access);
        mapping->accessible_devices.erase(access.location.id);
        if (access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
          mapping->accessible_devices.insert(access.location.id);
      }
    }
  });
}

// cuMemUnmap may block but does not protect pending work, so CheckUnmap runs before the wait.
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return RunDriverCall([&](CallScope& call) {
    call.RequireAllowedDuringCapture("cuMemUnmap");
    const std::vector<Mapping*> mappings = call->memory.FindMappings(ptr, size, "cuMemUnmap");
    MemoryCall memory_call(call, &Prices::unmap);
    const int owner = mappings.front()->physical->device;
    const int device = owner == kHost ? std::max(this_thread.device, 0) : owner;
    for (Mapping* mapping : mappings) {
      memory_call.AddHandle(*mapping->physical);
      call->race_detector.CheckUnmap(*mapping);
      call->memory.Remove(*mapping);
    }
    SynchronizeIfMappingBlocks(call, device, "cuMemUnmap");
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr ptr) {
  return RunDriverCall([&](CallScope& call) {
    const Mapping& mapping = call->memory.GetMapping(ptr);
    const int device = mapping.physical->device;
    const int context_device = device == kHost ? mapping.pinning_device : device;
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *static_cast<CUdeviceptr*>(data) = call->memory.GetAddressRange(mapping).first;
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *static_cast<std::size_t*>(data) = call->memory.GetAddressRange(mapping).second;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *static_cast<CUdeviceptr*>(data) = ptr;
        break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *static_cast<unsigned*>(data) = device == kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *static_cast<int*>(data) = context_device;
        break;
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        *static_cast<CUcontext*>(data) = GetContextHandle(context_device);
        break;
      // The booleans are written as one byte, which suits a zeroed result of any integer type.
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *static_cast<bool*>(data) = mapping.is_allocation && device != kHost;
        break;
      case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        *static_cast<bool*>(data) =
            mapping.is_allocation
                ? call->config.gpu_direct_rdma != GpuDirectRdma::kUnsupported
                : mapping.physical->properties.allocFlags.gpuDirectRDMACapable != 0;
        break;
      case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        *static_cast<unsigned*>(data) = mapping.physical->properties.requestedHandleTypes;
        break;
      default:
        throw DriverError{CUDA_ERROR_NOT_SUPPORTED};
    }
  });
}

// cuda.h promises nothing for cuMemMap memory, which therefore fails. Emulated copies take effect
// immediately, so the attribute changes nothing else.
CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute attribute,
                               CUdeviceptr ptr) {
  return RunDriverCall([&](CallScope& call) {
    Require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    Require(call->memory.GetMapping(ptr).is_allocation, CUDA_ERROR_NOT_SUPPORTED);
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* prop,
                                                CUmemGenericAllocationHandle handle) {
  return RunDriverCall(
      [&](CallScope& call) { *prop = call->memory.GetAllocation(handle)->properties; });
}

// Unlike cuPointerGetAttribute, succeeds for an unknown pointer.
CUresult cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  for (unsigned i = 0; i < numAttributes; ++i) cuPointerGetAttribute(data[i], attributes[i], ptr);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace millpond::emulator
