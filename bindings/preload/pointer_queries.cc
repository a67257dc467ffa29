// Queries about pointers into a pool. A block from cuMemAlloc must look like a driver allocation.
// Any other block is cuMemMap memory, whose pages libraries enumerate with cuMemGetAddressRange.
#include <algorithm>
#include <array>

#include "allocator/driver/context.h"
#include "bindings/preload/synchronous_blocks.h"

namespace millpond::preload {
namespace {

using internal::FindCall;

struct BlockRange {
  CUdeviceptr address = 0;
  std::size_t size = 0;
};

// A pool finds a block only by its first address, so this searches a snapshot. The snapshot is
// reused until an allocation has outdated the result.
class BlockIndex {
 public:
  std::optional<BlockRange> FindContaining(const Pool& pool, CUdeviceptr pointer) {
    if (const std::optional<BlockInfo> block = pool.Find(ToPointer(pointer)))
      return BlockRange{block->address, block->size};
    const internal::MutexLock lock(mutex_);
    std::optional<BlockRange> range = Search(pointer);
    const std::optional<BlockInfo> current =
        range ? pool.Find(ToPointer(range->address)) : std::nullopt;
    if (current && current->size == range->size) return range;
    if (pool.statistics().allocations == snapshot_.statistics.allocations) return range;
    snapshot_ = pool.snapshot();
    return Search(pointer);
  }

 private:
  // Includes free blocks, whose export then fails instead of exporting another block.
  std::optional<BlockRange> Search(CUdeviceptr pointer) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto next = std::ranges::upper_bound(snapshot_.blocks, pointer, {}, &BlockInfo::address);
    if (next == snapshot_.blocks.begin()) return std::nullopt;
    const BlockInfo& block = *std::prev(next);
    if (pointer - block.address >= block.size) return std::nullopt;
    return BlockRange{block.address, block.size};
  }

  internal::Mutex mutex_;
  Snapshot snapshot_ ABSL_GUARDED_BY(mutex_);
};

// Returns nullopt unless `pointer` is in the cuMemMap memory of a default pool.
std::optional<BlockRange> FindMappedBlock(CUdeviceptr pointer) {
  static const auto get_attributes =
      reinterpret_cast<PFN_cuPointerGetAttributes_v7000>(FindCall("cuPointerGetAttributes", 7000));
  static auto& indexes = *new std::array<BlockIndex, kMaxDeviceCount>;
  unsigned type = 0;
  int device = 0;
  unsigned is_allocation = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                           CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, attributes.size()> values = {&type, &device, &is_allocation};
  get_attributes(attributes.size(), attributes.data(), values.data(), pointer);
  if (type != CU_MEMORYTYPE_DEVICE || is_allocation != 0) return std::nullopt;
  const Pool* pool = Pool::FindDefault(Device(device));
  return pool != nullptr ? indexes.at(device).FindContaining(*pool, pointer) : std::nullopt;
}

bool IsRangeAttribute(CUpointer_attribute attribute) {
  return attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR ||
         attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE;
}

void WriteRangeAttribute(BlockRange range, CUpointer_attribute attribute, void* value) {
  if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
    *static_cast<CUdeviceptr*>(value) = range.address;
  } else {
    *static_cast<std::size_t*>(value) = range.size;
  }
}

// Writes the attributes that differ between cuMemAlloc and cuMemMap memory. Returns false for any
// other attribute.
bool WriteSynchronousAttribute(const SynchronousBlock& block, CUpointer_attribute attribute,
                               void* value) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *static_cast<CUcontext*>(value) = block.record->context;
      return true;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      *static_cast<std::uint64_t*>(value) = block.id;
      return true;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      WriteRangeAttribute({block.address, block.size}, attribute, value);
      return true;
    default:
      return false;
  }
}

// Replaces the driver's result for an attribute of a pool's block. For cuMemMap memory the driver's
// range is the address reservation. Programs pass the range's start to cuIpcGetMemHandle, which
// exports one block, so the range must be that block.
void ReplaceAttribute(CUpointer_attribute attribute, void* value, CUdeviceptr pointer) {
  if (value == nullptr) return;
  if (const std::optional<SynchronousBlock> block = FindSynchronousBlockContaining(pointer)) {
    // The driver has written 0, in a boolean of unspecified size.
    if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
      *static_cast<bool*>(value) = true;
    if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) *static_cast<unsigned*>(value) = 0;
    WriteSynchronousAttribute(*block, attribute, value);
  } else if (const auto range =
                 IsRangeAttribute(attribute) ? FindMappedBlock(pointer) : std::nullopt) {
    WriteRangeAttribute(*range, attribute, value);
  }
}

}  // namespace

CUresult GetAddressRange(Call& call, CUdeviceptr* base, std::size_t* size, CUdeviceptr pointer) {
  const std::optional<SynchronousBlock> block = FindSynchronousBlockContaining(pointer);
  if (!block) return call.Forward();
  if (base != nullptr) *base = block->address;
  if (size != nullptr) *size = block->size;
  return CUDA_SUCCESS;
}

CUresult GetPointerAttribute(Call& call, void* value, CUpointer_attribute attribute,
                             CUdeviceptr pointer) {
  const std::optional<SynchronousBlock> block = FindSynchronousBlockContaining(pointer);
  if (block && value != nullptr && WriteSynchronousAttribute(*block, attribute, value))
    return CUDA_SUCCESS;
  if (call.Forward() == CUDA_SUCCESS && (block || IsRangeAttribute(attribute)))
    ReplaceAttribute(attribute, value, pointer);
  return *call.result;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult GetPointerAttributes(Call& call, unsigned count, CUpointer_attribute* attributes,
                              void** values, CUdeviceptr pointer) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  const bool is_synchronous = FindSynchronousBlockContaining(pointer).has_value();
  for (unsigned i = 0; i < count; ++i) {
    if (is_synchronous || IsRangeAttribute(attributes[i]))
      ReplaceAttribute(attributes[i], values[i], pointer);
  }
  return CUDA_SUCCESS;
}

// The driver may reject CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, which RDMA needs, for cuMemMap memory. A
// context flag has the same effect on all memory.
CUresult SetPointerAttribute(Call& call, const void* value, CUpointer_attribute attribute,
                             CUdeviceptr pointer) {
  constexpr unsigned kSyncMemopsFlag = 0x80;  // CU_CTX_SYNC_MEMOPS, since CUDA 12.1.
  if (call.Forward() != CUDA_ERROR_NOT_SUPPORTED || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS ||
      !FindMappedBlock(pointer)) {
    return *call.result;
  }
  if (*static_cast<const unsigned*>(value) == 0) return CUDA_SUCCESS;
  const auto get_flags = reinterpret_cast<PFN_cuCtxGetFlags_v7000>(FindCall("cuCtxGetFlags", 7000));
  const auto set_flags = reinterpret_cast<CUresult (*)(unsigned)>(FindCall("cuCtxSetFlags", 12010));
  unsigned flags = 0;
  const CUresult result = get_flags(&flags);
  return result != CUDA_SUCCESS ? result : set_flags(flags | kSyncMemopsFlag);
}

// Libraries recognize cuMemAlloc memory by this failure. On success they would pair the page's
// handle with the block's range.
CUresult RetainAllocationHandle(Call& call, CUmemGenericAllocationHandle* /*handle*/,
                                void* pointer) {
  return FindSynchronousBlockContaining(ToAddress(pointer)) ? CUDA_ERROR_INVALID_VALUE
                                                            : call.Forward();
}

}  // namespace millpond::preload
