#pragma once

#include <cuda.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "bench/emulator/emulator.h"
#include "millpond/options.h"
#include "millpond/pool.h"

namespace millpond::bench {

// Millpond or a baseline allocator, on device 0. Allocate throws Error (kOutOfMemory) on failure.
class Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  virtual ~Allocator() = default;

  virtual void* Allocate(std::size_t bytes, CUstream stream) = 0;
  virtual void Free(void* pointer, std::size_t bytes, CUstream stream) = 0;

  // Returns null if Allocate would fail or would have to reclaim memory.
  virtual void* TryAllocate(std::size_t bytes, CUstream stream) {
    try {
      return Allocate(bytes, stream);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      return nullptr;
    }
  }
  // Null for a baseline allocator.
  virtual Pool* pool() { return nullptr; }

  // The stream on which the allocator orders a free. With kAllocationStream, the caller must make
  // the allocation stream wait for the freeing stream. With kUnordered, the emulator reports races.
  enum class FreeOrdering { kFreeStream, kAllocationStream, kUnordered };
  virtual FreeOrdering GetFreeOrdering() const { return FreeOrdering::kFreeStream; }

  // If false, the caller must make the freeing stream wait for every stream that used the block.
  virtual bool TracksUses() const { return false; }
  virtual void RecordUse(void* /*pointer*/, CUstream /*stream*/) {}

  // The allocator's own driver call counts. Used on a real GPU, where the testbed has none.
  virtual std::optional<emulator::Counts> ReadCounts() const { return std::nullopt; }
};

struct AllocatorConfig {
  std::string name = "millpond";
  std::string options;
  bool should_attach_streams = true;
};

inline constexpr std::array<std::string_view, 8> kAllocatorNames = {
    "millpond", "cuda-malloc", "cuda-async", "torch", "torch-expandable", "rmm", "tf-bfc", "cub"};

// Throws Error (kInvalidArgument) if the allocator is unavailable or does not support the options.
std::unique_ptr<Allocator> MakeAllocator(const AllocatorConfig& allocator_config,
                                         std::span<const CUstream> streams);

// Whether the allocator can run on the current device with its default options.
bool IsAvailable(std::string_view name);
// Why it cannot, as a clause, or nullopt if it can.
std::optional<std::string> GetUnavailableReason(std::string_view name);

}  // namespace millpond::bench
