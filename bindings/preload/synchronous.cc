// cudaMalloc, cudaFree, cudaMemGetInfo and cudaDeviceReset.
#include <algorithm>
#include <cstdlib>

#include "allocator/base/arithmetic.h"
#include "allocator/driver/context.h"
#include "bindings/preload/frameworks.h"
#include "bindings/preload/messages.h"
#include "bindings/preload/streams.h"
#include "bindings/preload/synchronous_blocks.h"
#include "millpond/quota.h"

namespace millpond::preload {
namespace {

using internal::RoundUp;

// The driver's allocations and pitches have this alignment, and textures need it.
constexpr std::size_t kTextureAlignment = 512;
static_assert(kAlignment % kTextureAlignment == 0);

// Returns null if the allocation must be forwarded to the driver.
DeviceRecord* FindDeviceForAllocation(const Caller& caller, std::size_t bytes) {
  static const bool is_pooling_disabled = std::getenv(kPlainAllocationsVariable) != nullptr;
  if (caller.is_library || bytes == 0 || bytes > kLargestRequest || GetCurrentContext() == nullptr)
    return nullptr;
  if (is_pooling_disabled || WantsPlainAllocations()) {
    CountAllocation(caller, AllocationKind::kPlainRequested, bytes);
    return nullptr;
  }
  // Calling the driver for each tensor would be far slower than the pool that `millpond run`
  // disables.
  const auto is_unpooled_caller = [&](const Framework& framework) {
    return framework.variable != nullptr && caller.client.name() == framework.client;
  };
  if (IsPlainAllocationLibraryLoaded() && std::ranges::none_of(kFrameworks, is_unpooled_caller)) {
    CountAllocation(caller, AllocationKind::kPlainForLibrary, bytes);
    return nullptr;
  }
  DeviceRecord* record = FindCurrentDevice();
  if (record == nullptr) CountAllocation(caller, AllocationKind::kNonPrimaryContext, bytes);
  return record;
}

CUresult AllocateFromDevicePool(DeviceRecord& record, const Caller& caller, CUdeviceptr* pointer,
                                std::size_t bytes) {
  const std::size_t size = RoundUp(bytes, kTextureAlignment);
  void* block = nullptr;
  try {
    block = record.pool.AllocateForAnyStream(size, caller.client);
  } catch (const OutOfMemory& error) {
    PrintOutOfMemoryOnce(error);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *pointer = ToAddress(block);
  InsertSynchronousBlock({*pointer, bytes, block, &record});
  CountAllocation(caller, AllocationKind::kSynchronous, bytes);
  return CUDA_SUCCESS;
}

// Synchronizes peer devices, then frees `block`. A capturing peer cannot be synchronized, in which
// case the free is deferred to a later call.
void FreeAfterPeers(DeviceRecord& record, void* block) {
  std::vector<void*> blocks = record.ExtractDeferredFrees();
  blocks.push_back(block);
  const bool are_peers_idle =
      record.peer_mask == 0 || std::ranges::all_of(ListDeviceRecords(), [&](DeviceRecord* peer) {
        return (record.peer_mask >> peer->device() & 1) == 0 || peer->pool.AwaitDevice();
      });
  for (void* freed_block : blocks)
    are_peers_idle ? record.pool.FreeAfterDevice(freed_block) : record.DeferFree(freed_block);
}

}  // namespace

CUresult AllocateSynchronous(Call& call, CUdeviceptr* pointer, std::size_t bytes) {
  const Caller caller = FindCaller(call.return_address);
  DeviceRecord* record = pointer != nullptr ? FindDeviceForAllocation(caller, bytes) : nullptr;
  return record != nullptr ? AllocateFromDevicePool(*record, caller, pointer, bytes)
                           : ForwardAllocationWithRetry(call, bytes);
}

CUresult AllocatePitched(Call& call, CUdeviceptr* pointer, std::size_t* pitch, std::size_t width,
                         std::size_t height, unsigned element_bytes) {
  const Caller caller = FindCaller(call.return_address);
  const std::size_t row_bytes = RoundUp(width, kTextureAlignment);
  std::size_t bytes = 0;
  const bool is_valid = pointer != nullptr && pitch != nullptr &&
                        (element_bytes == 4 || element_bytes == 8 || element_bytes == 16) &&
                        !__builtin_mul_overflow(row_bytes, height, &bytes);
  DeviceRecord* record = is_valid ? FindDeviceForAllocation(caller, bytes) : nullptr;
  if (record == nullptr) return ForwardAllocationWithRetry(call, is_valid ? bytes : 0);
  *pitch = row_bytes;
  return AllocateFromDevicePool(*record, caller, pointer, bytes);
}

// Like cuMemFree, synchronizes the device unless the block is stream-ordered.
CUresult FreeSynchronous(Call& call, CUdeviceptr pointer) {
  const std::optional<SynchronousBlock> synchronous_block = ExtractSynchronousBlock(pointer);
  DeviceRecord* record = synchronous_block ? synchronous_block->record : FindOwningDevice(pointer);
  if (record == nullptr) return FreeUnknownPointer(call, pointer);
  try {
    if (synchronous_block) {
      FreeAfterPeers(*record, synchronous_block->block);
      record->pool.AwaitDevice();
    } else {
      record->pool.FreeAfterDevice(ToPointer(pointer));
    }
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kProcessState) return CUDA_SUCCESS;
    // cuCtxSynchronize returns the sticky error's CUresult.
    const internal::ContextScope scope(record->context);
    return internal::Cuda().CtxSynchronize();
  }
  return CUDA_SUCCESS;
}

// Reports cached memory as free, as programs expect after cudaFree. PyTorch's cache is excluded, as
// with its native allocator. Under a quota, the total is the quota.
CUresult GetMemoryInfo(Call& call, std::size_t* free, std::size_t* total) {
  if (call.Forward() != CUDA_SUCCESS) return *call.result;
  // With a quota this creates the default pool, whose growth is bounded by it.
  const std::optional<Quota> quota = ReadQuota(Device::Current());
  if (quota && total != nullptr) *total = quota->total_bytes;
  if (free == nullptr) return CUDA_SUCCESS;
  if (Pool* pool = Pool::FindDefault(Device::Current())) {
    std::size_t freed_bytes = 0;
    for (const ClientUsage& usage : pool->clients()) {
      if (usage.client.name() != "torch") freed_bytes += usage.peak_live_bytes - usage.live_bytes;
    }
    const AvailableMemory memory = pool->ReadAvailableMemory();
    *free = memory.growth_bytes + std::min(freed_bytes, memory.free_page_bytes);
  }
  return CUDA_SUCCESS;
}

// A reset frees cuMemAlloc allocations and preserves stream-ordered ones.
CUresult ResetDevice(Call& call, CUdevice device) {
  if (Pool::FindDefault(Device(device)) == nullptr) return call.Forward();
  DeviceRecord& record = GetDeviceRecord(device);
  if (record.is_invalidated) return call.Forward();
  ClearStreams();

  try {
    for (void* block : ExtractSynchronousBlocks(record)) record.pool.FreeAfterDevice(block);
    for (void* block : record.ExtractDeferredFrees()) record.pool.FreeAfterDevice(block);
    record.pool.PrepareForReset();
  } catch (const Error&) {
    record.is_invalidated = true;
  }
  return call.Forward();
}

}  // namespace millpond::preload
