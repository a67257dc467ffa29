#include "allocator/pool/pool_impl.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/pool/slow_path.h"

namespace millpond::internal {
namespace {

void ValidateSize(std::size_t bytes) {
  if (bytes <= kLargestRequest) return;
  ThrowInvalidArgument(absl::StrFormat(
      "bytes=%d exceeds the maximum allocation size of %s. Check for a negative, uninitialized or "
      "overflowed size.",
      bytes, FormatSize(kLargestRequest)));
}

}  // namespace

PoolImpl::PoolImpl(Device device, Memory memory)
    : device_(DeviceState::Open(device, memory)),
      cache_(device_->context(), memory, device_->captures(), events_,
             [this] { memory_.MarkPagesInUseAtCapture(); }),
      memory_(*device_, cache_, events_) {}

void* PoolImpl::Allocate(const AllocationRequest& request) {
  RequireUsableCuda();
  ValidateSize(request.bytes);
  if (request.bytes == 0) return nullptr;
  const auto deliver_events = events_.DeliverOnExit();
  if (cache_.is_over_limit()) {
    cache_.GetCapture(request.stream);  // The release must know of this stream's capture.
    ShrinkToLimit();
  }
  return cache_.Allocate(request, [&](CacheMiss& miss) {
    if (is_idle_releaser_stopped_.exchange(false)) StartIdleReleaser();
    Reclaimer reclaimer = CreateReclaimer();
    return SlowPath(memory_, cache_, reclaimer, request, miss).Allocate();
  });
}

void* PoolImpl::AllocateShareable(std::size_t bytes, CUstream stream, Sharing sharing) {
  RequireUsableCuda();
  if (device_->is_host()) ThrowInvalidArgument("Only device memory can be shareable.");
  {
    // Freed shareable blocks are never reused, so they are released before another is created.
    const DriverScope scope(device_->context());
    memory_.ReleasePages({.bytes = kLargestRequest,
                          .only_category = SizeCategory::kDedicated,
                          .is_capturing = IsCapturing(device_->context(), stream)});
  }
  return Allocate({.bytes = bytes, .stream = stream, .sharing = sharing});
}

void PoolImpl::FreeSlowPath(void* pointer, CUstream stream) {
  const auto deliver_events = events_.DeliverOnExit();
  ReleaseAfterFree(/*is_capturing=*/cache_.Free(pointer, stream));
}

void PoolImpl::FreeBound(void* pointer) {
  if (pointer == nullptr || !IsCudaUsable()) return;
  const auto deliver_events = events_.DeliverOnExit();
  cache_.FreeBound(pointer);
  ReleaseAfterFree(/*is_capturing=*/false);
}

void PoolImpl::FreeAfterDevice(void* pointer, bool records_context_event) {
  if (pointer == nullptr || !IsCudaUsable()) return;
  const auto deliver_events = events_.DeliverOnExit();
  cache_.FreeAfterDevice(pointer, records_context_event);
  ReleaseAfterFree(/*is_capturing=*/false);
}

void PoolImpl::ReleaseAfterFree(bool is_capturing) {
  try {
    if (memory_.is_debug() && !is_capturing) Trim(0, /*should_synchronize=*/true);
    ShrinkToLimit();
  } catch (const Error&) {
    // The block is freed. The next allocation reports the same error.
  }
}

void PoolImpl::ShrinkToLimit() {
  if (!cache_.is_over_limit() || calls_until_shrink_-- > 0) return;
  calls_until_shrink_ =
      static_cast<std::int64_t>(cache_.GetUsage().block_count / kBlocksPerShrinkCall);
  Trim(cache_.max_reserved_bytes(), /*should_synchronize=*/false);
}

std::size_t PoolImpl::Trim(std::size_t keep_bytes, bool should_synchronize) {
  // Other threads may keep freeing, so the waits are bounded: one each for free pages, pending
  // blocks, the pages under those, and frees that only a context-wide wait covers.
  constexpr int kMaxWaitCount = 4;
  const DriverScope scope(device_->context());
  std::size_t released_bytes = 0;
  for (int waits_left = should_synchronize ? kMaxWaitCount : 0;; --waits_left) {
    const std::size_t excess_bytes = SaturatingSubtract(cache_.reserved_bytes(), keep_bytes);
    const std::size_t bytes = memory_.ReleasePages({.bytes = excess_bytes});
    released_bytes += bytes;
    if (bytes >= excess_bytes || waits_left == 0 ||
        !(memory_.WaitForFrees({.bytes = excess_bytes - bytes}) || memory_.SynchronizeContext())) {
      break;
    }
  }
  memory_.ReleaseOverflow(should_synchronize);
  if (released_bytes > 0) cache_.ResetPeakDemand();
  return released_bytes;
}

void PoolImpl::MakeRoom(std::size_t bytes) {
  ValidateSize(bytes);
  Reclaimer reclaimer = CreateReclaimer();
  ReclaimRequest request{.requested_bytes = bytes, .is_for_pool = false};
  do {
    request.missing_bytes = SaturatingSubtract(bytes, memory_.GetBudget().available_to_process);
    if (request.missing_bytes == 0) return;
  } while (reclaimer.RunNextStage(request));
  reclaimer.ThrowOutOfMemory(request);
}

PoolMemory::OptionChange PoolImpl::ApplyOptions(absl::FunctionRef<void(OptionState&)> update) {
  const DriverScope scope(device_->context());
  const PoolMemory::OptionChange change = memory_.UpdateOptions(update);
  StartIdleReleaser();
  return change;
}

void PoolImpl::UpdateOptions(absl::FunctionRef<void(OptionState&)> update) {
  const DriverScope scope(device_->context());
  const PoolMemory::OptionChange change = ApplyOptions(update);
  Trim(change.keep_bytes, /*should_synchronize=*/true);
  if (change.preallocate_bytes == 0) return;
  if (const std::size_t failed_bytes = memory_.Preallocate(change.preallocate_bytes)) {
    CreateReclaimer().ThrowOutOfMemory({.requested_bytes = failed_bytes});
  }
}

void PoolImpl::EnablePeerAccess(Device peer) {
  const DriverScope scope(device_->context());
  if (peer == device_->device() || device_->is_host()) return;
  // Creating a context is slow, so it happens before any lock is acquired.
  const Context peer_context(peer.ordinal());
  memory_.EnablePeerAccess(peer_context);
  cache_.AddPeer(peer);
}

void PoolImpl::StartIdleReleaser() {
  const Options options = memory_.GetOptions();
  if ((options.idle_seconds > 0 || options.host_overflow > 0) && !device_->is_host()) {
    idle_releaser_.Start();
  }
}

void PoolImpl::StopBackgroundReleases() {
  endpoint_.Close();
  idle_releaser_.Stop();
}

void PoolImpl::PrepareForReset() {
  endpoint_.DisableDriverCalls();
  // No driver call may overlap the reset. The next miss restarts it.
  idle_releaser_.Stop();
  absl::Cleanup stop_on_failure = [this] { StopBackgroundReleases(); };
  const DriverScope scope(device_->context());
  const absl::Cleanup destroy_events = [this] { cache_.DestroyEvents(); };
  device_->ReleaseIdleResources();
  for (void* pointer : memory_.ListAllocatedInSegments()) Free(pointer, CU_STREAM_LEGACY);
  const bool has_synchronized = cache_.SynchronizeContext(/*is_forced=*/true);
  Trim(0, /*should_synchronize=*/true);
  if (!has_synchronized || memory_.HasSegments()) {
    ThrowInvalidArgument("A graph or another thread still uses this pool.");
  }
  std::move(stop_on_failure).Cancel();
  is_idle_releaser_stopped_ = true;
}

bool PoolImpl::Close() noexcept {
  StopBackgroundReleases();
  try {
    const DriverScope scope(device_->context());
    Trim(0, /*should_synchronize=*/true);
    if (!memory_.Close()) return false;
    suspender_.Close();
    return true;
  } catch (const Error&) {
    // Work may still access the memory, or the context has a sticky error. The driver frees the
    // memory with the context.
    return true;
  }
}

}  // namespace millpond::internal
