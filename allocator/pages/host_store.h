// Host memory for the contents of suspended blocks.
//
// Pinning memory takes 18 times as long as the copy. A copy therefore goes through small pinned
// staging buffers, on several threads, which share the page faults. Memory that the caller retains
// is pinned once, and is then copied directly.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "allocator/driver/context.h"
#include "allocator/heap/free_block_snapshot.h"

namespace millpond::internal {

struct HostChunk {
  std::byte* data = nullptr;
  bool is_pinned = false;
  bool is_retained = false;
};

// The bytes of ascending device extents, concatenated and divided among chunks of one size.
struct HostImage {
  std::vector<Extent> extents;
  std::vector<HostChunk> chunks;
};

// Not thread-safe. Every method requires a DriverScope and a NoCaptureScope, and no enqueued work
// may access the extents.
class HostStore {
 public:
  explicit HostStore(const Context& context) : context_(context) {}

  // Fills `image.chunks` from `image.extents`, and returns the copied bytes. Throws kOutOfMemory if
  // the host has too little memory. Pass the image to Recycle also after an exception.
  std::size_t Save(HostImage& image);
  // Copies back the parts of the image that lie in the ascending `extents`.
  void Restore(HostImage& image, std::span<const Extent> extents, bool should_pin);

  // Makes the image's chunks unused. The retained ones are kept for a later Save.
  void Recycle(const HostImage& image);
  void StopRetaining();
  // Frees the unused chunks that are not retained. Those that the driver may still access stay
  // until the next call.
  void FreeUnusedChunks() noexcept;

  std::size_t bytes() const;

 private:
  struct Transfer;

  HostChunk MapChunk();
  void RunTransfer(Transfer& transfer);

  const Context& context_;
  std::vector<HostChunk> unused_chunks_;
  std::size_t chunk_count_ = 0;
};

}  // namespace millpond::internal
