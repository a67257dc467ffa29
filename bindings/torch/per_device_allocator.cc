#include "per_device_allocator.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

namespace millpond::torch {
namespace {

// The stack of the allocator call in progress. It is gathered on entry, because growth and release
// events arrive under the pool's locks, where taking the GIL could deadlock.
thread_local const Context* current_call_context = nullptr;

class ScopedCallContext {
 public:
  ScopedCallContext(const History& history, caching::RecordContext level)
      : context_(history.GatherContext(level)),
        outer_(std::exchange(current_call_context, &context_)) {}
  ScopedCallContext(const ScopedCallContext&) = delete;
  ScopedCallContext& operator=(const ScopedCallContext&) = delete;
  ~ScopedCallContext() { current_call_context = outer_; }

  static Context GetCurrent() {
    return current_call_context != nullptr ? *current_call_context : nullptr;
  }

 private:
  Context context_;
  const Context* outer_;
};

unsigned GetClientNumber() {
  static const unsigned number = [] {
    unsigned client_number = 0;
    CheckStatus(millpond_name_client("torch", &client_number));
    return client_number;
  }();
  return number;
}

void OnMemoryEvent(void* context, const millpond_event* event_pointer) {
  PerDeviceAllocator& device_allocator = *static_cast<PerDeviceAllocator*>(context);
  const millpond_event& event = *event_pointer;
  if (event.kind == MILLPOND_EVENT_OUT_OF_MEMORY) return;
  const bool is_growth = event.kind == MILLPOND_EVENT_GROW;
  const auto action = event.is_segment != 0
                          ? (is_growth ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE)
                          : (is_growth ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP);
  device_allocator.RecordMemoryEvent({action, device_allocator.index(), event.address, event.bytes},
                                     event.is_for_small_blocks != 0,
                                     /*is_native=*/false);
}

}  // namespace

bool IsInAllocatorCall() { return current_call_context != nullptr; }

PerDeviceAllocator::PerDeviceAllocator(DeviceIndex device, SharedState& shared)
    : device_(device),
      shared_(shared),
      native_pools_(device, shared.native, attachments_),
      mem_pools_(device, shared.native, native_pools_, attachments_),
      fraction_(caching::CUDAAllocatorConfig::per_process_memory_fraction()) {}

millpond_pool* PerDeviceAllocator::InitializePool() {
  const std::lock_guard lock(mutex_);
  if (pool_ != nullptr) return pool_;
  millpond_pool* pool = nullptr;
  CheckStatus(millpond_default_pool(device_, &pool));
  // FSDP frees gradients that another stream still reads, without calling record_stream.
  CheckStatus(millpond_allow_unrecorded_uses_by_default(pool));
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device_));
  total_bytes_ = static_cast<double>(properties.totalGlobalMem);
  ApplyFraction(pool);

  // Count memory that was reserved earlier, by `preallocate` or by other clients.
  millpond_statistics initial{};
  CheckStatus(millpond_read_statistics(pool, &initial, sizeof initial));
  if (initial.held_bytes > 0) block_tracker_.CountMemory(true, initial.held_bytes, false, false);
  millpond_registration* permanent_registration = nullptr;
  CheckStatus(millpond_observe_memory(pool, OnMemoryEvent, this, &permanent_registration));
  return pool_ = pool;
}

// PyTorch's fraction caps the allocator's reserved bytes, so it maps to the `limit` option.
std::size_t PerDeviceAllocator::ComputeLimit(std::size_t current_limit) const {
  const std::size_t limit =
      current_limit != applied_limit_ ? current_limit : configured_limit_.load();
  const double fraction = fraction_;
  if (fraction >= 1) return limit;
  const auto cap = static_cast<std::size_t>(fraction * total_bytes_);
  return std::min(limit, cap - std::min<std::size_t>(cap, native_bytes_));
}

void PerDeviceAllocator::ApplyFraction(millpond_pool* pool) {
  millpond_options options{};
  CheckStatus(millpond_read_options(pool, &options, sizeof options));
  if (options.limit == applied_limit_ && ComputeLimit(options.limit) == options.limit) return;
  // The updater runs under the pool's lock, so a concurrent set_options is not overwritten.
  const auto update = [](void* context, const millpond_options* current) {
    PerDeviceAllocator& device_allocator = *static_cast<PerDeviceAllocator*>(context);
    const std::size_t limit = device_allocator.ComputeLimit(current->limit);
    if (current->limit != device_allocator.applied_limit_)
      device_allocator.configured_limit_ = current->limit;
    device_allocator.applied_limit_ = limit;
    thread_local std::string text;
    text = c10::str("preallocate=", std::min(limit, current->preallocate),
                    ",limit=", limit == MILLPOND_UNSET ? "default" : std::to_string(limit));
    return text.c_str();
  };
  CheckStatus(millpond_update_options(pool, update, this));
}

void PerDeviceAllocator::SetFraction(double fraction) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction:", fraction,
              ". Please set within [0, 1].");
  const std::lock_guard lock(mutex_);
  fraction_ = fraction;
  if (is_initialized()) ApplyFraction(pool_);
}

void PerDeviceAllocator::EmptyCache(MempoolId_t id) {
  if (!is_initialized()) return;
  const ScopedCallContext call_context(shared_.history, caching::RecordContext::ALL);
  if (native_bytes_ > 0) {
    native_pools_.FreeDeferredBlocks();
    shared_.native.emptyCache(id);
  }
  if (id == kNoPool) {
    CheckStatus(millpond_empty_cache(pool_, nullptr));
  } else if (const std::size_t released_bytes = mem_pools_.ConsumeReleasedPoolBytes(id);
             released_bytes > 0 && !attachments_.IsCapturing()) {
    const c10::cuda::CUDAGuard guard(device_);
    c10::cuda::device_synchronize();
    const std::size_t held_bytes = ReadPoolStatistics().held_bytes;
    CheckStatus(millpond_trim(pool_, held_bytes - std::min(released_bytes, held_bytes), nullptr));
  }
  ApplyFraction(pool_);
}

void PerDeviceAllocator::ReleaseNativeCache() {
  if (native_bytes_ > 0) native_pools_.ReleaseCache();
}

void PerDeviceAllocator::ReplaceNativeBlocks(
    MempoolId_t id, const std::vector<std::pair<void*, BlockEntry>>& blocks) {
  const ScopedCallContext call_context(shared_.history, caching::RecordContext::STATE);
  BlockTracker::Totals totals;
  for (const auto& [pointer, entry] : block_tracker_.List(id)) {
    block_tracker_.Remove(pointer, totals);
    native_pools_.ForgetBlock(pointer);
    if (shared_.history.is_tracing()) RecordBlockEvent(/*is_allocation=*/false, pointer, entry);
  }
  for (const auto& [pointer, entry] : blocks) RegisterBlock(pointer, entry);
}

millpond_pool* PerDeviceAllocator::GetUncachedPool() {
  const std::lock_guard lock(mutex_);
  if (uncached_pool_ == nullptr)
    CheckStatus(millpond_create_pool(device_, "debug=1", &uncached_pool_));
  return uncached_pool_;
}

millpond_status PerDeviceAllocator::AllocateFromTarget(const MemPools::Target& target,
                                                       BlockEntry& entry, void*& pointer) {
  entry.pool = target.id;
  entry.origin = target.private_pool != nullptr ? BlockOrigin::kBound : BlockOrigin::kNative;
  if (target.private_pool != nullptr) {
    return millpond_private_allocate(target.private_pool.get(), RoundSize(entry.requested),
                                     entry.stream, &pointer);
  }
  return AllocateFromNative(entry, pointer);
}

millpond_status PerDeviceAllocator::AllocateFromNative(const BlockEntry& entry, void*& pointer) {
  const bool has_fraction = fraction_ < 1;
  if (has_fraction) {
    const millpond_statistics statistics = ReadPoolStatistics();
    const double used_fraction =
        static_cast<double>(statistics.held_bytes - statistics.cached_bytes) / total_bytes_;
    shared_.native.setMemoryFraction(std::max(fraction_ - used_fraction, 0.0), device_);
    has_native_limit_ = true;
  } else if (has_native_limit_ && has_native_limit_.exchange(false)) {
    shared_.native.setMemoryFraction(1, device_);
  }
  try {
    pointer = native_pools_.Allocate(entry.requested, entry.stream);
  } catch (const c10::OutOfMemoryError&) {
    // The native allocator rounds a segment up by at most this many bytes.
    constexpr std::size_t kMaxRoundingBytes = std::size_t{20} << 20;
    const millpond_status status = millpond_make_room(pool(), entry.requested + kMaxRoundingBytes);
    if (status != MILLPOND_OK) return status;
    pointer = native_pools_.Allocate(entry.requested, entry.stream);
  }
  if (has_fraction) ApplyFraction(pool());
  return MILLPOND_OK;
}

void* PerDeviceAllocator::Allocate(std::size_t bytes, cudaStream_t stream,
                                   bool is_stream_attached) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < std::size_t{1} << 60,
                   "CUDA out of memory. Tried to allocate more than 1EB memory.");
  std::optional<ScopedCallContext> call_context;
  if (shared_.history.is_tracing()) [[unlikely]] {
    call_context.emplace(shared_.history, caching::RecordContext::STATE);
  }
  BlockEntry entry{bytes, stream};
  void* pointer = nullptr;
  millpond_status status = MILLPOND_OK;
  if (!shared_.is_caching.load(std::memory_order_relaxed)) [[unlikely]] {
    entry.origin = BlockOrigin::kUncached;
    status = millpond_allocate(GetUncachedPool(), bytes, nullptr, &pointer);
  } else if (const auto target = mem_pools_.FindRoute(stream)) [[unlikely]] {
    status = AllocateFromTarget(*target, entry, pointer);
  } else if (shared_.is_native_default.load(std::memory_order_relaxed) &&
             !attachments_.IsCapturing()) [[unlikely]] {
    status = AllocateFromTarget({}, entry, pointer);
  } else {
    status = millpond_allocate_for(pool(), RoundSize(bytes), stream, GetClientNumber(), &pointer);
    if (!is_stream_attached && status == MILLPOND_OK) [[unlikely]] {
      entry.origin = BlockOrigin::kBound;
      status = millpond_bind(pool(), pointer, stream);
    }
  }
  if (status != MILLPOND_OK) [[unlikely]] {
    pointer = HandleAllocationFailure(status, entry);
  }
  RegisterBlock(pointer, entry);
  return pointer;
}

void* PerDeviceAllocator::AllocateFromOomPools(BlockEntry& entry) {
  void* pointer = nullptr;
  for (const MemPools::Target& target : mem_pools_.List(/*only_use_on_oom=*/true)) {
    try {
      if (target.private_pool != nullptr) {
        AllocateFromTarget(target, entry, pointer);
      } else {
        entry = {entry.requested, entry.stream, target.id, BlockOrigin::kNative};
        pointer = native_pools_.AllocateWithoutRoute(target.id, entry.requested, entry.stream);
      }
      if (pointer != nullptr) return pointer;
    } catch (const c10::OutOfMemoryError&) {
      continue;
    }
  }
  return nullptr;
}

void* PerDeviceAllocator::HandleAllocationFailure(millpond_status status, BlockEntry& entry) {
  const std::string explanation = millpond_last_error();
  const bool may_be_out_of_memory =
      status == MILLPOND_OUT_OF_MEMORY || status == MILLPOND_INVALID_ARGUMENT;
  TORCH_CHECK(may_be_out_of_memory, explanation);
  const auto [free, total] = shared_.native.getMemoryInfo(device_);
  TORCH_CHECK(status == MILLPOND_OUT_OF_MEMORY || entry.requested > total, explanation);
  if (void* pointer = entry.pool == kNoPool ? AllocateFromOomPools(entry) : nullptr) return pointer;

  block_tracker_.CountFailure();
  History& history = shared_.history;
  history.Record(history.MakeEntry({TraceEntry::OOM, device_, free, entry.requested, entry.stream},
                                   ScopedCallContext::GetCurrent()));
  const caching::DeviceStats stats = block_tracker_.Read({});
  c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(entry.requested),
                                   stats.allocated_bytes[0].current,
                                   stats.reserved_bytes[0].current, {c10::kCUDA, device_});
  std::unique_lock lock(shared_.observers_mutex);
  const auto observers = shared_.oom_observers;
  lock.unlock();
  for (const auto& observer : observers) {
    observer(device_, RoundSize(entry.requested), std::min<std::size_t>(total, applied_limit_),
             free);
  }
  // Libraries that reduce the batch size match this message.
  using c10::CachingAllocator::format_size;
  C10_THROW_ERROR(OutOfMemoryError,
                  c10::str("CUDA out of memory. Tried to allocate ", format_size(entry.requested),
                           ". GPU ", int{device_}, " has a total capacity of ", format_size(total),
                           " of which ", format_size(free), " is free.\n", explanation));
}

void PerDeviceAllocator::AllocateAt(void* pointer, std::size_t bytes, cudaStream_t stream,
                                    MempoolId_t id) {
  const ScopedCallContext call_context(shared_.history, caching::RecordContext::STATE);
  if (id == kNoPool) {
    CheckStatus(millpond_allocate_at(pool(), pointer, RoundSize(bytes), stream));
    CheckStatus(millpond_bind(pool(), pointer, stream));
  } else {
    const MemPools::Target target = mem_pools_.Find(id);
    TORCH_CHECK(
        target.private_pool != nullptr,
        "Millpond cannot restore an address in a pool that PyTorch's native allocator serves.");
    CheckStatus(
        millpond_private_allocate_at(target.private_pool.get(), pointer, RoundSize(bytes), stream));
  }
  RegisterBlock(pointer, {bytes, stream, id, BlockOrigin::kBound});
}

inline void PerDeviceAllocator::RegisterBlock(void* pointer, const BlockEntry& entry) {
  const BlockTracker::Totals totals = block_tracker_.Add(pointer, entry);
  if (shared_.history.is_tracing()) [[unlikely]] {
    RecordBlockEvent(/*is_allocation=*/true, pointer, entry);
  }
  if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
    (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
  }
  // The native allocator reports its blocks to the profiler itself.
  if (entry.origin == BlockOrigin::kNative) return;
  c10::reportMemoryUsageToProfiler(pointer, static_cast<std::int64_t>(RoundSize(entry.requested)),
                                   totals.allocated, totals.reserved, {c10::kCUDA, device_});
}

bool PerDeviceAllocator::Free(void* pointer) {
  BlockTracker::Totals totals;
  const std::optional<BlockEntry> entry = block_tracker_.Remove(pointer, totals);
  if (!entry) return false;
  if (shared_.history.is_tracing()) [[unlikely]] {
    RecordBlockEvent(/*is_allocation=*/false, pointer, *entry);
  }
  if (entry->origin == BlockOrigin::kNative) [[unlikely]] {
    native_pools_.Free(pointer);
    return true;
  }
  if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
  }
  c10::reportMemoryUsageToProfiler(pointer, -static_cast<std::int64_t>(RoundSize(entry->requested)),
                                   totals.allocated, totals.reserved, {c10::kCUDA, device_});
  millpond_status status = MILLPOND_OK;
  if (entry->origin == BlockOrigin::kOnStream) [[likely]] {
    status = millpond_free(pool_, pointer, entry->stream);
  } else if (entry->origin == BlockOrigin::kBound) {
    status = millpond_free_bound(pool_, pointer);
  } else {
    // With caching disabled, this calls cuMemFree, which synchronizes the device.
    status = millpond_free(uncached_pool_, pointer, nullptr);
  }
  // The caller is a destructor, so do not throw. The next allocation reports the same error.
  if (status != MILLPOND_OK)
    TORCH_WARN_ONCE("Millpond could not free a block. ", millpond_last_error());
  return true;
}

bool PerDeviceAllocator::RecordUse(void* pointer, c10::cuda::CUDAStream stream) {
  const std::optional<BlockEntry> entry = block_tracker_.Find(pointer);
  if (!entry) return false;
  if (entry->origin == BlockOrigin::kNative) {
    native_pools_.RecordUse(pointer, stream);
  } else if (stream.device_index() != device_ || stream.stream() != entry->stream) {
    // A default stream handle refers to the current device.
    const c10::cuda::CUDAGuard guard(stream.device_index());
    if (stream.device_index() == device_) attachments_.Attach(pool(), stream);
    CheckStatus(millpond_record_use(GetPoolForOrigin(entry->origin), pointer, stream));
  }
  return true;
}

void PerDeviceAllocator::RecordBlockEvent(bool is_allocation, void* pointer,
                                          const BlockEntry& entry) {
  if (entry.origin == BlockOrigin::kUncached) return;
  History& history = shared_.history;
  Context context = is_allocation ? ScopedCallContext::GetCurrent()
                                  : history.GatherContext(caching::RecordContext::ALL);
  if (is_allocation) {
    history.StoreContext(pointer, context);
  } else if (const Context allocation_context = history.RemoveContext(pointer);
             context == nullptr) {
    context = allocation_context;
  }
  const auto address = reinterpret_cast<std::size_t>(pointer);
  const auto record = [&](TraceEntry::Action action) {
    history.Record(history.MakeEntry(
        {action, device_, address, entry.requested, entry.stream, entry.pool}, context));
  };
  // PyTorch's viewer requires a segment under every block, so record one for an alias mapping.
  millpond_block block{};
  if (entry.origin != BlockOrigin::kNative) millpond_find(pool_, pointer, &block, sizeof block);
  const auto record_alias_mapping = [&](TraceEntry::Action action) {
    if (block.is_stitched == 0) return;
    history.Record(history.MakeEntry({action, device_, address, block.size}),
                   /*should_notify_trackers=*/false);
  };
  if (is_allocation) {
    record_alias_mapping(TraceEntry::SEGMENT_MAP);
    record(TraceEntry::ALLOC);
  } else {
    record(TraceEntry::FREE_REQUESTED);
    record(TraceEntry::FREE_COMPLETED);
    record_alias_mapping(TraceEntry::SEGMENT_UNMAP);
  }
}

void PerDeviceAllocator::RecordMemoryEvent(const History::TraceEvent& event, bool is_small,
                                           bool is_native) {
  const bool is_segment =
      event.action == TraceEntry::SEGMENT_ALLOC || event.action == TraceEntry::SEGMENT_FREE;
  const bool is_growth =
      event.action == TraceEntry::SEGMENT_ALLOC || event.action == TraceEntry::SEGMENT_MAP;
  block_tracker_.CountMemory(is_growth, event.bytes, is_small, is_segment);
  if (is_native) native_bytes_ += is_growth ? event.bytes : -event.bytes;
  History& history = shared_.history;
  // NCCL's tracker registers each new segment, and expects its release to be reported beforehand.
  if (history.is_tracing())
    history.Record(history.MakeEntry(event, ScopedCallContext::GetCurrent()),
                   /*should_notify_trackers=*/is_native || !is_segment);
}

}  // namespace millpond::torch
