#pragma once

#include <atomic>
#include <optional>

#include "millpond/libraries.h"

namespace millpond::internal {

// Tracks workspace bytes. Allocates from `custom_source`, or from the pool if that is null.
class WorkspaceAllocator final : public WorkspaceSource {
 public:
  WorkspaceAllocator(Pool& pool, WorkspaceSource* custom_source)
      : pool_(pool), custom_source_(custom_source) {}

  Workspace AllocateWorkspace(std::size_t bytes, Stream stream);
  std::optional<Workspace> TryAllocateWorkspace(std::size_t bytes, Stream stream);

  void* Allocate(std::size_t bytes, Stream stream) override;
  void* TryAllocate(std::size_t bytes, Stream stream) override;
  void Free(void* pointer, std::size_t bytes, Stream stream) noexcept override;

  std::size_t bytes() const { return bytes_; }
  std::size_t peak_bytes() const { return peak_bytes_; }

 private:
  void* TrackAllocation(void* pointer, std::size_t bytes);

  Pool& pool_;
  WorkspaceSource* custom_source_;
  std::atomic<std::size_t> bytes_ = 0;
  std::atomic<std::size_t> peak_bytes_ = 0;
};

}  // namespace millpond::internal
