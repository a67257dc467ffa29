#include "allocator/libraries/workspace_allocator.h"

namespace millpond::internal {

Workspace WorkspaceAllocator::AllocateWorkspace(std::size_t bytes, Stream stream) {
  if (bytes == 0) return {};
  return {*this, Allocate(bytes, stream), bytes, stream};
}

std::optional<Workspace> WorkspaceAllocator::TryAllocateWorkspace(std::size_t bytes,
                                                                  Stream stream) {
  if (bytes == 0) return Workspace();
  void* pointer = TryAllocate(bytes, stream);
  if (pointer == nullptr) return std::nullopt;
  return Workspace(*this, pointer, bytes, stream);
}

void* WorkspaceAllocator::Allocate(std::size_t bytes, Stream stream) {
  return TrackAllocation(custom_source_ != nullptr ? custom_source_->Allocate(bytes, stream)
                                                   : pool_.Allocate(bytes, stream),
                         bytes);
}

void* WorkspaceAllocator::TryAllocate(std::size_t bytes, Stream stream) {
  return TrackAllocation(custom_source_ != nullptr ? custom_source_->TryAllocate(bytes, stream)
                                                   : pool_.TryAllocate(bytes, stream),
                         bytes);
}

void* WorkspaceAllocator::TrackAllocation(void* pointer, std::size_t bytes) {
  if (pointer == nullptr) return nullptr;
  const std::size_t current_bytes = bytes_ += bytes;
  std::size_t peak = peak_bytes_;
  while (peak < current_bytes && !peak_bytes_.compare_exchange_weak(peak, current_bytes)) {
  }
  return pointer;
}

void WorkspaceAllocator::Free(void* pointer, std::size_t bytes, Stream stream) noexcept {
  bytes_ -= bytes;
  if (custom_source_ != nullptr) return custom_source_->Free(pointer, bytes, stream);
  try {
    pool_.FreeWithDeviceFallback(pointer, stream);
  } catch (const Error&) {
    // For example a sticky CUDA error, which the next pool call reports.
  }
}

}  // namespace millpond::internal
