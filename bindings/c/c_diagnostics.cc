// The C API for statistics, snapshots, events and traces.
#include <algorithm>

#include "bindings/c/conversions.h"
#include "millpond/quota.h"

namespace millpond::internal {
namespace {

static_assert(MILLPOND_BOUND_QUOTA == static_cast<int>(Bound::kQuota));
static_assert(MILLPOND_EVENT_OUT_OF_MEMORY == static_cast<int>(Event::Kind::kOutOfMemory));
static_assert(MILLPOND_BLOCK_REMAPPED == static_cast<int>(BlockState::kRemapped));
static_assert(std::size(millpond_statistics{}.slow_path_stages) == kSlowPathStageCount);

CUstream_st* ToStreamHandle(std::optional<Stream> stream) {
  return stream ? stream->handle() : nullptr;
}

millpond_block ConvertBlock(const BlockInfo& block) {
  return {block.address,
          block.size,
          block.requested,
          static_cast<millpond_block_state>(block.state),
          ToStreamHandle(block.stream),
          block.private_pool,
          block.is_among_small_blocks,
          block.is_stitched,
          static_cast<millpond_block_location>(block.location)};
}

millpond_options ConvertOptions(const Options& options) {
  millpond_options c_struct{options.limit.value_or(MILLPOND_UNSET),
                            options.fraction,
                            options.max_growth.value_or(MILLPOND_UNSET),
                            options.preallocate,
                            options.headroom.value_or(MILLPOND_UNSET),
                            options.debug,
                            options.allow_unrecorded_uses};
  c_struct.idle_seconds = options.idle_seconds;
  c_struct.host_overflow = options.host_overflow;
  options.oom_snapshot.copy(c_struct.oom_snapshot, sizeof c_struct.oom_snapshot - 1);
  return c_struct;
}

millpond_status RegisterObserver(millpond_pool* pool, millpond_observer observer, void* context,
                                 Detail detail, millpond_registration** registration) {
  const auto forward_event = [=](const Event& event) {
    const millpond_event c_struct{static_cast<millpond_event_kind>(event.kind),
                                  event.sequence,
                                  event.address,
                                  event.bytes,
                                  ToStreamHandle(event.stream),
                                  event.is_for_small_blocks,
                                  event.is_segment,
                                  event.is_on_host};
    observer(context, &c_struct);
  };
  return ReturnRegistration(registration, [&] {
    RequireNonNull(observer, "observer");
    return ToPool(pool).Observe(forward_event, detail);
  });
}

}  // namespace
}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

millpond_status millpond_observe(millpond_pool* pool, millpond_observer observer, void* context,
                                 millpond_registration** registration) {
  return RegisterObserver(pool, observer, context, Detail::kEveryCall, registration);
}

millpond_status millpond_observe_memory(millpond_pool* pool, millpond_observer observer,
                                        void* context, millpond_registration** registration) {
  return RegisterObserver(pool, observer, context, Detail::kMemoryOnly, registration);
}

millpond_status millpond_record(millpond_pool* pool, const char* path,
                                millpond_registration** registration) {
  return ReturnRegistration(registration,
                            [&] { return ToPool(pool).Record(&RequireNonNull(path, "path")); });
}

millpond_status millpond_read_options(millpond_pool* pool, millpond_options* options, size_t size) {
  return TranslateExceptions([&] {
    CopyOut(ConvertOptions(ToPool(pool).options()), RequireNonNull(options, "options"), size);
  });
}

millpond_status millpond_update_options(millpond_pool* pool, millpond_options_updater updater,
                                        void* context) {
  return TranslateExceptions([&] {
    RequireNonNull(updater, "updater");
    ToPool(pool).UpdateOptions([&](const Options& current) {
      const millpond_options c_struct = ConvertOptions(current);
      return std::string(NullToEmpty(updater(context, &c_struct)));
    });
  });
}

millpond_status millpond_register_stack_provider(millpond_stack_provider provider, void* context,
                                                 millpond_registration** registration) {
  return ReturnRegistration(registration, [&] {
    RequireNonNull(provider, "provider");
    return RegisterStackProvider(
        [=](const void* block) { return NullToEmpty(provider(context, block)); });
  });
}

millpond_status millpond_read_obtainable_bytes(millpond_pool* pool, size_t* bytes) {
  return TranslateExceptions(
      [&] { RequireNonNull(bytes, "bytes") = ToPool(pool).ReadObtainableBytes(); });
}

millpond_status millpond_read_quota(int device, size_t* total_bytes, size_t* available_bytes) {
  return TranslateExceptions([&] {
    const Quota quota = ReadQuota(ToDevice(device)).value_or(Quota{MILLPOND_UNSET, MILLPOND_UNSET});
    RequireNonNull(total_bytes, "total_bytes") = quota.total_bytes;
    RequireNonNull(available_bytes, "available_bytes") = quota.available_bytes;
  });
}

millpond_status millpond_read_statistics(millpond_pool* pool, millpond_statistics* statistics,
                                         size_t size) {
  return TranslateExceptions([&] {
    const Statistics current = ToPool(pool).statistics();
    millpond_statistics c_struct{
        .live_bytes = current.live_bytes,
        .peak_live_bytes = current.peak_live_bytes,
        .held_bytes = current.held_bytes,
        .peak_held_bytes = current.peak_held_bytes,
        .cached_bytes = current.cached_bytes,
        .pending_bytes = current.pending_bytes,
        .reserved_address_bytes = current.reserved_address_bytes,
        .live_blocks = current.live_blocks,
        .allocations = current.allocations,
        .misses = current.misses,
        .failures = current.failures,
        .memory_calls = current.memory_calls,
        .stream_waits = current.stream_waits,
        .host_waits = current.host_waits,
        .uses_plain_segments = current.backing == Backing::kSegments ? 1U : 0U,
    };
    std::ranges::copy(current.slow_path_stages, c_struct.slow_path_stages);
    c_struct.suspended_bytes = current.suspended_bytes;
    c_struct.host_copy_bytes = current.host_copy_bytes;
    c_struct.overflow_bytes = current.overflow_bytes;
    c_struct.peak_overflow_bytes = current.peak_overflow_bytes;
    c_struct.overflow_allocations = current.overflow_allocations;
    CopyOut(c_struct, RequireNonNull(statistics, "statistics"), size);
  });
}

millpond_status millpond_reset_peaks(millpond_pool* pool) {
  return TranslateExceptions([&] { ToPool(pool).ResetPeaks(); });
}

millpond_status millpond_visit_blocks(millpond_pool* pool, millpond_block_visitor visitor,
                                      void* context) {
  return TranslateExceptions([&] {
    RequireNonNull(visitor, "visitor");
    for (const BlockInfo& block : ToPool(pool).snapshot().blocks) {
      const millpond_block c_struct = ConvertBlock(block);
      visitor(context, &c_struct);
    }
  });
}

millpond_status millpond_find(millpond_pool* pool, const void* pointer, millpond_block* block,
                              size_t size) {
  return TranslateExceptions([&] {
    const std::optional<BlockInfo> found = ToPool(pool).Find(pointer);
    if (!found)
      throw Error(ErrorCode::kInvalidPointer,
                  "The argument 'pointer' is not an allocated block of this pool.");
    CopyOut(ConvertBlock(*found), RequireNonNull(block, "block"), size);
  });
}

int millpond_read_last_shortage(millpond_shortage* shortage, size_t size) {
  const Shortage* last = GetLastShortage();
  if (last == nullptr || shortage == nullptr) return 0;
  std::uint64_t tried_stages = 0;
  for (const SlowPathStage stage : last->tried)
    tried_stages |= 1ULL << static_cast<unsigned>(stage);
  CopyOut({.device = last->device.ordinal(),
           .requested_bytes = last->requested_bytes,
           .failed_call = last->failed_call.c_str(),
           .was_retried = last->was_retried,
           .is_host_memory = last->is_host_memory,
           .live_bytes = last->pool.live_bytes,
           .held_bytes = last->pool.held_bytes,
           .cached_bytes = last->pool.cached_bytes,
           .pending_bytes = last->pool.pending_bytes,
           .card_total_bytes = last->card_total_bytes,
           .card_free_bytes = last->card_free_bytes,
           .other_pools_bytes = last->other_pools_bytes,
           .outside_pools_bytes = last->outside_pools_bytes.value_or(MILLPOND_UNSET),
           .others_bytes = last->others_bytes,
           .bound = static_cast<millpond_bound>(last->bound),
           .bound_bytes = last->bound_bytes,
           .quota_used_bytes = last->quota_used_bytes,
           .in_capture = last->in_capture,
           .tried_stages = tried_stages,
           .sufficient_overflow_bytes = last->sufficient_overflow_bytes},
          *shortage, size);
  return 1;
}

millpond_status millpond_visit_last_shortage(millpond_block_visitor largest_blocks,
                                             millpond_block_visitor pinning_blocks,
                                             millpond_client_visitor clients, void* context) {
  const auto visit_blocks = [&](const std::vector<BlockInfo>& blocks,
                                millpond_block_visitor visitor) {
    for (const BlockInfo& block : blocks) {
      const millpond_block c_struct = ConvertBlock(block);
      visitor(context, &c_struct);
    }
  };
  return TranslateExceptions([&] {
    if (GetLastShortage() == nullptr) return;
    // A copy, because a failure in a visitor replaces the original.
    const Shortage shortage = *GetLastShortage();
    if (largest_blocks != nullptr) visit_blocks(shortage.largest_blocks, largest_blocks);
    if (pinning_blocks != nullptr) visit_blocks(shortage.pinning_blocks, pinning_blocks);
    if (clients != nullptr) VisitClients(shortage.clients, clients, context);
  });
}
