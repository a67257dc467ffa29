#include "allocator/pages/host_store.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/driver/owned_stream.h"
#include "allocator/platform/host_memory.h"
#include "allocator/policy/tuning.h"
#include "millpond/error.h"

namespace millpond::internal {

// A device extent, and the offset of its bytes in an image.
struct ImageExtent : Extent {
  std::size_t offset = 0;

  std::size_t end_offset() const { return offset + size; }
};

namespace {

// Returns the parts of the image's extents that lie in `selected`.
std::vector<ImageExtent> IntersectImage(const HostImage& image, std::span<const Extent> selected) {
  std::vector<ImageExtent> parts;
  std::size_t offset = 0;
  for (const Extent& saved : image.extents) {
    for (; !selected.empty() && selected[0].address < saved.end(); selected = selected.subspan(1)) {
      const Address start = std::max(saved.address, selected[0].address);
      const Address end = std::min(saved.end(), selected[0].end());
      if (start < end) parts.push_back({{start, end - start}, offset + (start - saved.address)});
      if (selected[0].end() > saved.end()) break;
    }
    offset += saved.size;
  }
  return parts;
}

// Copies of pageable memory are slower but correct, so a limit on pinned memory is no error.
void TryPinChunk(HostChunk& chunk) {
  if (chunk.is_pinned) return;
  const CUresult result = Cuda().MemHostRegister(chunk.data, kHostChunkBytes, 0);
  chunk.is_pinned = result != CUDA_ERROR_NOT_SUPPORTED && result != CUDA_ERROR_OPERATING_SYSTEM &&
                    CheckUnless(CUDA_ERROR_OUT_OF_MEMORY, result, "cuMemHostRegister");
}

[[noreturn]] void ThrowOutOfHostMemory(const std::string& cause) {
  throw Error(ErrorCode::kOutOfMemory,
              "Out of host memory: " + cause +
                  ". No data was lost. Free host memory, or discard or leave some tags, and repeat "
                  "the call.");
}

}  // namespace

// One copy between the device and an image. Each thread takes the next chunk that none has taken.
struct HostStore::Transfer {
  void CopyChunks(std::byte* staging) {
    const OwnedStream stream = CreateStream(CU_STREAM_NON_BLOCKING);
    for (std::size_t index = next_index++; index < chunks.size(); index = next_index++) {
      HostChunk& chunk = chunks[index];
      const std::size_t offset = index * kHostChunkBytes;
      if (should_pin) TryPinChunk(chunk);
      if (chunk.is_pinned) {
        EnqueueCopies(offset, kHostChunkBytes, chunk.data, stream.get());
        continue;
      }
      for (std::size_t start = 0; start < kHostChunkBytes; start += kStagingBytes) {
        CopyThroughStaging(offset + start, chunk.data + start, staging, stream.get());
      }
    }
    Check(Cuda().StreamSynchronize(stream.get()), "cuStreamSynchronize");
  }

  void CopyThroughStaging(std::size_t offset, std::byte* data, std::byte* staging,
                          CUstream stream) const {
    const std::span<const ImageExtent> parts = FindOverlapping(offset, kStagingBytes);
    if (parts.empty()) return;
    const std::size_t bytes = std::min(kStagingBytes, parts.back().end_offset() - offset);
    if (!is_to_host) std::memcpy(staging, data, bytes);
    EnqueueCopies(offset, bytes, staging, stream);
    Check(Cuda().StreamSynchronize(stream), "cuStreamSynchronize");
    if (is_to_host) std::memcpy(data, staging, bytes);
  }

  // `data` holds `bytes` of the image, from `offset`.
  void EnqueueCopies(std::size_t offset, std::size_t bytes, std::byte* data,
                     CUstream stream) const {
    for (const ImageExtent& part : FindOverlapping(offset, bytes)) {
      const std::size_t start = std::max(offset, part.offset);
      const std::size_t size = std::min(offset + bytes, part.end_offset()) - start;
      const Address address = part.address + (start - part.offset);
      std::byte* host = data + (start - offset);
      if (is_to_host) {
        Check(Cuda().MemcpyDtoHAsync(host, address, size, stream), "cuMemcpyDtoHAsync");
      } else {
        Check(Cuda().MemcpyHtoDAsync(address, host, size, stream), "cuMemcpyHtoDAsync");
      }
    }
  }

  std::span<const ImageExtent> FindOverlapping(std::size_t offset, std::size_t bytes) const {
    return {std::ranges::upper_bound(extents, offset, {}, &ImageExtent::end_offset),
            std::ranges::lower_bound(extents, offset + bytes, {}, &ImageExtent::offset)};
  }

  const std::vector<ImageExtent> extents;
  const std::span<HostChunk> chunks;
  const bool is_to_host = false;
  const bool should_pin = false;
  std::atomic<std::size_t> next_index = 0;
};

HostChunk HostStore::MapChunk() {
  // Reserved now, so that returning a chunk cannot throw.
  if (unused_chunks_.capacity() <= chunk_count_) unused_chunks_.reserve(2 * chunk_count_ + 1);
  std::byte* data = MapHostMemory(kHostChunkBytes);
  if (data == nullptr) {
    ThrowOutOfHostMemory("the operating system rejected a mapping after " + FormatSize(bytes()));
  }
  ++chunk_count_;
  return {data};
}

void HostStore::RunTransfer(Transfer& transfer) {
  if (transfer.extents.empty()) return;
  const auto pageable_count =
      static_cast<std::size_t>(std::ranges::count(transfer.chunks, false, &HostChunk::is_pinned));
  const std::size_t thread_count = std::clamp<std::size_t>(
      std::min<std::size_t>(pageable_count, std::thread::hardware_concurrency()), 1,
      kHostChunkBytes / kStagingBytes);
  std::byte* staging = nullptr;
  if (pageable_count > 0) {
    const HostChunk mapped = MapChunk();
    HostChunk& chunk = unused_chunks_.emplace_back(mapped);
    TryPinChunk(chunk);
    staging = chunk.data;
  }

  std::vector<std::exception_ptr> errors(thread_count);
  const auto run_worker = [&](std::size_t index) {
    try {
      const DriverScope scope(context_);
      transfer.CopyChunks(staging + index * kStagingBytes);
    } catch (...) {
      errors[index] = std::current_exception();
      transfer.next_index = transfer.chunks.size();
    }
  };
  {
    std::vector<std::jthread> threads;
    try {
      while (threads.size() + 1 < thread_count)
        threads.emplace_back(run_worker, threads.size() + 1);
    } catch (const std::system_error&) {
      // The threads that have started copy all chunks.
    }
    run_worker(0);
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

std::size_t HostStore::Save(HostImage& image) {
  std::vector<ImageExtent> extents = IntersectImage(image, image.extents);
  const std::size_t image_bytes = extents.empty() ? 0 : extents.back().end_offset();
  const std::size_t chunk_count = RoundUp(image_bytes, kHostChunkBytes) / kHostChunkBytes;
  image.chunks.reserve(chunk_count);
  for (std::size_t i = unused_chunks_.size(); i-- > 0 && image.chunks.size() < chunk_count;) {
    if (!unused_chunks_[i].is_retained) continue;
    std::swap(unused_chunks_[i], unused_chunks_.back());
    image.chunks.push_back(unused_chunks_.back());
    unused_chunks_.pop_back();
  }
  if (const std::size_t missing_bytes = (chunk_count - image.chunks.size()) * kHostChunkBytes) {
    const std::size_t available_bytes =
        SaturatingSubtract(ReadAvailableHostBytes(), kHostHeadroomBytes);
    if (missing_bytes > available_bytes) {
      ThrowOutOfHostMemory(absl::StrFormat("Suspend needs %s more, and %s is available",
                                           FormatSize(missing_bytes), FormatSize(available_bytes)));
    }
  }
  while (image.chunks.size() < chunk_count) image.chunks.push_back(MapChunk());
  Transfer transfer{.extents = std::move(extents), .chunks = image.chunks, .is_to_host = true};
  RunTransfer(transfer);
  return image_bytes;
}

void HostStore::Restore(HostImage& image, std::span<const Extent> extents, bool should_pin) {
  Transfer transfer{
      .extents = IntersectImage(image, extents), .chunks = image.chunks, .should_pin = should_pin};
  RunTransfer(transfer);
}

void HostStore::Recycle(const HostImage& image) {
  unused_chunks_.insert(unused_chunks_.end(), image.chunks.begin(), image.chunks.end());
}

void HostStore::StopRetaining() {
  for (HostChunk& chunk : unused_chunks_) chunk.is_retained = false;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded already.
void HostStore::FreeUnusedChunks() noexcept {
  if (std::ranges::all_of(unused_chunks_, &HostChunk::is_retained)) return;
  // A transfer that failed may have left copies in flight.
  if (Cuda().CtxSynchronize() != CUDA_SUCCESS) return;
  chunk_count_ -= std::erase_if(unused_chunks_, [](const HostChunk& chunk) {
    if (chunk.is_retained) return false;
    // A device reset unregisters all memory.
    const CUresult result = chunk.is_pinned ? Cuda().MemHostUnregister(chunk.data) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED) return false;
    UnmapHostMemory(chunk.data, kHostChunkBytes);
    return true;
  });
}

std::size_t HostStore::bytes() const { return chunk_count_ * kHostChunkBytes; }

}  // namespace millpond::internal
