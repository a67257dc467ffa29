#include "allocator/pool/suspender.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "allocator/base/errors.h"

namespace millpond::internal {
namespace {

TagIndex FindTag(const std::vector<std::string>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    ThrowInvalidArgument(absl::StrFormat("The pool has no tag '%s'. Its tags are: [%s].", name,
                                         absl::StrJoin(names.begin() + 1, names.end(), ", ")));
  }
  return static_cast<TagIndex>(found - names.begin());
}

[[noreturn]] void ThrowCaptureInProgress(const char* operation) {
  ThrowInvalidArgument(absl::StrFormat(
      "Cannot %s during a CUDA graph capture, because it synchronizes the device. End the capture "
      "first.",
      operation));
}

// Streams of other devices may access the pool's blocks too.
void SynchronizeAllUsers(CentralCache& cache, const char* operation) {
  for (const int ordinal : cache.ListOtherDevices()) {
    const std::shared_ptr<DeviceState> device = DeviceState::Open(Device(ordinal), Memory::kDevice);
    const DriverScope scope(device->context());
    const NoCaptureScope no_capture(device->captures());
    if (!no_capture) ThrowCaptureInProgress(operation);
    Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");
  }
  if (!cache.SynchronizeContext(/*is_forced=*/true)) ThrowCaptureInProgress(operation);
}

}  // namespace

void Suspender::RunExclusively(const char* name, absl::FunctionRef<void()> operation) {
  const MutexLock lock(mutex_);
  const DriverScope scope(memory_.device().context());
  const NoCaptureScope no_capture(memory_.device().captures());
  if (!no_capture) ThrowCaptureInProgress(name);
  SynchronizeAllUsers(cache_, name);
  const absl::Cleanup free_host_memory = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    FreeUnusedHostMemory();
  };
  operation();
}

SuspendResult Suspender::Suspend(const SuspendOptions& options) {
  if (memory_.uses_segments()) {
    ThrowInvalidArgument(
        "Suspend keeps addresses through CUDA's virtual memory management, which this pool does "
        "not use: it holds pinned memory, `debug` is set, or the driver does not support it.");
  }
  const std::vector<std::string> names = cache_.ListTagNames();
  std::map<TagIndex, SuspendAction> actions;
  for (const auto& [name, action] : options.actions) actions[FindTag(names, name)] = action;
  for (std::size_t tag = 0; tag < names.size(); ++tag) actions.emplace(tag, options.default_action);
  std::erase_if(actions, [](const auto& entry) { return entry.second == SuspendAction::kLeave; });

  memory_.device().ReleaseIdleResources();
  SuspendResult result;
  RunExclusively("suspend",
                 [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { result = SuspendTags(actions); });
  return result;
}

SuspendResult Suspender::SuspendTags(const std::map<TagIndex, SuspendAction>& actions) {
  std::vector<TagIndex> new_tags;
  absl::Cleanup roll_back = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const TagIndex tag : new_tags) EndSuspension(tag);
  };
  for (const auto& [tag, action] : actions) {
    if (images_.contains(tag)) continue;
    memory_.SetSuspended(tag, true);
    images_[tag];
    new_tags.push_back(tag);
  }
  SuspendResult result;
  result.released_bytes =
      memory_.ReleasePages({.bytes = kLargestRequest, .only_category = SizeCategory::kDedicated});
  for (const auto& [tag, action] : actions)
    result.released_bytes += memory_.ReleaseUnusedPages(tag);
  for (const TagIndex tag : new_tags) {
    if (actions.at(tag) == SuspendAction::kDiscard) continue;
    images_[tag].extents = cache_.ListUnsharedExtents(tag);
    result.copied_bytes += store_.Save(images_[tag]);
  }
  std::move(roll_back).Cancel();

  result.shared_bytes = memory_.CountDedicatedBytes();
  for (const auto& [tag, action] : actions) {
    const PoolMemory::SuspendedPages pages = memory_.SuspendPages(tag);
    result.released_bytes += pages.released_bytes;
    result.shared_bytes += pages.exported_bytes;
  }
  cache_.ResetPeakDemand();
  try {
    memory_.RetryFailedReleases();
  } catch (const Error& error) {
    throw Error(error.code(), std::string(error.what()) +
                                  " The blocks are suspended and their data is intact. Call "
                                  "Suspend again to finish the release, or call Resume.");
  }
  return result;
}

void Suspender::Resume(const ResumeOptions& options, Reclaimer reclaimer) {
  const std::vector<std::string> names = cache_.ListTagNames();
  std::vector<TagIndex> tags;
  for (const std::string& name : options.tags.value_or(names)) tags.push_back(FindTag(names, name));
  std::ranges::sort(tags);
  tags.erase(std::ranges::unique(tags).begin(), tags.end());

  ReclaimRequest request;
  do {
    std::optional<PoolMemory::ResumeFailure> failure;
    RunExclusively("resume", [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      failure = ResumeTags(tags, options);
    });
    if (!failure) return;
    request = {.requested_bytes = failure->required_bytes, .missing_bytes = failure->missing_bytes};
  } while (reclaimer.RunNextStage(request));
  reclaimer.ThrowOutOfMemory(request);
}

// If a copy fails, the tags stay suspended and keep their new pages, which it may still access.
std::optional<PoolMemory::ResumeFailure> Suspender::ResumeTags(std::vector<TagIndex> tags,
                                                               const ResumeOptions& options) {
  std::erase_if(tags, [this](TagIndex tag)
                          ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !images_.contains(tag); });
  for (const TagIndex tag : tags) memory_.ReleaseUnusedPages(tag);
  if (const auto failure = memory_.ResumePages(tags)) return failure;
  for (const TagIndex tag : tags) {
    store_.Restore(images_[tag], cache_.ListUnsharedExtents(tag), options.retain_host_memory);
  }
  for (const TagIndex tag : tags) {
    for (HostChunk& chunk : images_[tag].chunks) chunk.is_retained = options.retain_host_memory;
    EndSuspension(tag);
  }
  if (!options.retain_host_memory && !options.tags) store_.StopRetaining();
  return std::nullopt;
}

void Suspender::EndSuspension(TagIndex tag) {
  store_.Recycle(images_.extract(tag).mapped());
  memory_.SetSuspended(tag, false);
}

void Suspender::FreeUnusedHostMemory() {
  store_.FreeUnusedChunks();
  cache_.SetHostCopyBytes(store_.bytes());
}

void Suspender::Close() {
  const MutexLock lock(mutex_);
  if (store_.bytes() == 0) return;
  for (auto& [tag, image] : images_) store_.Recycle(std::exchange(image, {}));
  store_.StopRetaining();
  FreeUnusedHostMemory();
}

}  // namespace millpond::internal
