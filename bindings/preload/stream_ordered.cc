// cudaMallocAsync and cudaFreeAsync.
#include <array>

#include "bindings/preload/driver_pools.h"
#include "bindings/preload/messages.h"
#include "bindings/preload/streams.h"
#include "bindings/preload/synchronous_blocks.h"
#include "millpond/size.h"

namespace millpond::preload {
namespace {

// The inputs that determine a call's route.
struct RouteKey {
  Client client;
  CUstream stream = nullptr;
  CUcontext context = nullptr;  // Set only for a default stream.
  CUmemoryPool pool = nullptr;
  std::uint64_t routing_epoch = 0;

  friend bool operator==(const RouteKey&, const RouteKey&) = default;
};

struct Route {
  Pool* pool = nullptr;  // Null if the call is forwarded to the driver.
  Client client;
};

// Calls `find` on a miss in a thread-local cache. A hit takes no lock.
template <typename Find>
[[gnu::always_inline]] inline Route FindRouteCached(Client client, Stream stream, CUmemoryPool pool,
                                                    const Find& find) {
  static thread_local std::array<std::pair<RouteKey, Route>, 64> route_cache;
  const RouteKey key{client, stream.handle(),
                     IsDefaultStream(stream) ? GetCurrentContext() : nullptr, pool,
                     routing_epoch.load(std::memory_order_acquire)};
  const std::uint64_t hash_input = client.number() ^ ToAddress(key.stream);
  auto& [cached_key, cached_route] = route_cache[hash_input * 0x9E3779B97F4A7C15 >> 58];
  if (cached_key == key) [[likely]] {
    return cached_route;
  }
  const StreamInfo info = LookUpStream(stream);
  const Route route = find(info);
  if (info.is_cacheable && route.pool != nullptr) {
    cached_key = key;
    cached_route = route;
  }
  return route;
}

CUresult FreeSlowPath(Call& call, CUdeviceptr pointer, Stream stream) {
  const std::optional<SynchronousBlock> synchronous_block = ExtractSynchronousBlock(pointer);
  DeviceRecord* owner = synchronous_block ? synchronous_block->record : FindOwningDevice(pointer);
  if (owner == nullptr) return FreeUnknownPointer(call, pointer);
  void* block = synchronous_block ? synchronous_block->block : ToPointer(pointer);
  // A pool cannot name a green context's default stream, but a device-wide wait covers it.
  if (IsDefaultStream(stream) && FindCurrentDevice() == nullptr) {
    owner->pool.FreeAfterDevice(block);
    return CUDA_SUCCESS;
  }
  // Free resolves a default stream on the pool's device, and RecordUse on the current device.
  if (IsDefaultStream(stream) && GetCurrentContext() != owner->context)
    owner->pool.RecordUse(block, stream);
  owner->pool.Free(block, stream);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult AllocateFromPool(Call& call, CUdeviceptr* pointer, std::size_t bytes, CUmemoryPool pool,
                          CUstream stream) {
  if (pointer == nullptr || bytes - 1 >= kLargestRequest) return call.Forward();
  const Stream resolved_stream = call.ResolveStream(stream);
  const Caller caller = FindCallerCached(call.return_address, &call);
  if (caller.is_library) return ForwardAllocationWithRetry(call, bytes);
  const Route route =
      FindRouteCached(caller.client, resolved_stream, pool, [&](const StreamInfo& info) {
        // During a capture, the driver adds an allocation node to the graph.
        if (info.is_capturing) return Route();
        DeviceRecord* record = info.record == nullptr ? nullptr
                               : pool != nullptr      ? FindDeviceForDriverPool(pool)
                                                      : FindDeviceForCurrentPool(*info.record);
        if (record != nullptr && record == info.record) return Route{&record->pool, caller.client};
        if (info.record != nullptr) {
          CountAllocation(caller, AllocationKind::kDriverPool, bytes);
        } else if (GetCurrentContext() != nullptr) {
          CountAllocation(caller, AllocationKind::kNonPrimaryContext, bytes);
        }
        return Route();
      });
  if (route.pool == nullptr) return ForwardAllocationWithRetry(call, bytes);
  try {
    *pointer = ToAddress(route.pool->Allocate(bytes, resolved_stream, route.client));
  } catch (const OutOfMemory& error) {
    PrintOutOfMemoryOnce(error);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return CUDA_SUCCESS;
}

CUresult AllocateAsync(Call& call, CUdeviceptr* pointer, std::size_t bytes, CUstream stream) {
  return AllocateFromPool(call, pointer, bytes, nullptr, stream);
}

CUresult FreeAsync(Call& call, CUdeviceptr pointer, CUstream stream) {
  const Stream resolved_stream = call.ResolveStream(stream);
  const Route route =
      FindRouteCached(Client(), resolved_stream, nullptr, [](const StreamInfo& info) {
        return Route{info.record != nullptr ? &info.record->pool : nullptr};
      });
  const std::optional<BlockInfo> block =
      route.pool != nullptr ? route.pool->Find(ToPointer(pointer)) : std::nullopt;
  if (!block) return FreeSlowPath(call, pointer, resolved_stream);
  // The pool attributes cuMemAlloc blocks to the legacy stream.
  if (block->stream == Stream::Legacy()) ExtractSynchronousBlock(pointer);
  route.pool->Free(ToPointer(pointer), resolved_stream);
  return CUDA_SUCCESS;
}

}  // namespace millpond::preload
