#include "stream_attachments.h"

#include <algorithm>

namespace millpond::torch {

bool StreamAttachments::AttachSlowPath(millpond_pool* pool, c10::cuda::CUDAStream stream) {
  // An external stream's id is its handle.
  const auto id = static_cast<std::size_t>(stream.id());
  if (id >= kMaxStreamCount || id == reinterpret_cast<std::size_t>(stream.stream())) return false;
  const std::lock_guard lock(mutex_);
  // The stream stays unattached until the last capture ends.
  if (capture_count_ > 0) {
    deferred_streams_.emplace(stream.stream(), id);
  } else {
    AttachLocked(pool, stream.stream(), id);
  }
  return true;
}

void StreamAttachments::AttachLocked(millpond_pool* pool, cudaStream_t stream, std::size_t id) {
  millpond_registration* registration = nullptr;
  if (is_attached_[id] || millpond_attach(pool, stream, &registration) != MILLPOND_OK) return;
  attached_.emplace_back(stream, Registration(registration, millpond_unregister));
  is_attached_[id] = true;
}

bool StreamAttachments::IsAttached(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  return stream == nullptr || std::ranges::any_of(attached_, [&](const auto& attachment) {
           return attachment.first == stream;
         });
}

void StreamAttachments::AnnounceCapture(millpond_pool* pool, cudaStream_t stream) {
  millpond_registration* registration = nullptr;
  CheckStatus(millpond_announce_capture(pool, stream, nullptr, &registration));
  announcements_.emplace_back(registration, millpond_unregister);
}

void StreamAttachments::BeginCapture(millpond_pool* pool, cudaStream_t origin) {
  const std::lock_guard capture_lock(capture_mutex_);
  std::vector<cudaStream_t> streams;
  if (origin != nullptr) streams.push_back(origin);
  {
    const std::lock_guard lock(mutex_);
    pool_ = pool;
    // Streams are not attached while capture_count_ > 0.
    if (capture_count_++ == 0) {
      for (const auto& [stream, attachment] : attached_) streams.push_back(stream);
    }
  }
  try {
    for (cudaStream_t stream : streams) AnnounceCapture(pool, stream);
  } catch (const c10::Error&) {
    EndCaptureLocked();
    throw;
  }
}

void StreamAttachments::EndCapture() {
  const std::lock_guard capture_lock(capture_mutex_);
  EndCaptureLocked();
}

void StreamAttachments::EndCaptureLocked() {
  if (capture_count_ == 1) announcements_.clear();
  const std::lock_guard lock(mutex_);
  if (--capture_count_ > 0) return;
  // Attaching a stream also informs the pool that it is no longer capturing.
  for (const auto& [stream, id] : std::exchange(deferred_streams_, {}))
    AttachLocked(pool_, stream, id);
}

}  // namespace millpond::torch
