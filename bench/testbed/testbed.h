#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "allocator/driver/context.h"
#include "bench/emulator/emulator.h"
#include "bench/testbed/driver.h"

namespace millpond::bench {

// An allocated block.
struct Block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::uint8_t tag = 0;  // The value that BeginBlock wrote to it.
};

struct ViolationSummary {
  std::uint64_t count = 0;
  std::vector<std::string> examples;
};

// Runs work on device 0 and detects memory errors caused by an allocator. On the emulator the race
// detector finds them; on a GPU, kernels write each block and verify it. The context is current on
// the creating thread. Methods that take a block are thread-safe.
class Testbed {
 public:
  static std::unique_ptr<Testbed> CreateEmulated(const emulator::Config& config);
  // If `capacity` is set, allocates device memory until only `capacity` bytes are free.
  static std::unique_ptr<Testbed> CreateReal(std::optional<std::size_t> capacity = std::nullopt);

  Testbed(const Testbed&) = delete;
  Testbed& operator=(const Testbed&) = delete;
  virtual ~Testbed();

  const internal::Context& context() const { return context_; }
  static std::string GetDeviceName();

  // Creates a non-blocking stream that the testbed owns.
  CUstream AddStream();
  std::vector<CUstream> AddStreams(std::size_t count);
  // Records an event on `stream`. The caller can use it until RecycleEvent.
  CUevent RecordEvent(CUstream stream);
  void WaitEvent(CUstream stream, CUevent event);
  void RecycleEvent(CUevent event);
  // Call before a device reset.
  void DestroyEvents();
  // Makes `later` wait for the work queued on `earlier`.
  void OrderStreams(CUstream earlier, CUstream later);
  void Synchronize();

  // Call BeginBlock after allocating a block, to write it, and EndBlock before freeing it.
  Block BeginBlock(void* pointer, std::size_t bytes, CUstream stream);
  virtual void ReadBlock(const Block& block, CUstream stream) = 0;
  virtual void EndBlock(const Block& block) = 0;
  // Launches work that runs much longer than the host's next few calls.
  virtual void StallStream(CUstream stream) = 0;

  // The emulator's clock. Advance it once per trace row.
  virtual std::atomic<std::uint64_t>& clock() = 0;
  virtual std::size_t GetPeakHeldBytes() = 0;
  virtual std::size_t GetPeakAddressBytes() { return 0; }
  // Returns the driver call counters without the testbed's own calls, or nullopt on a GPU.
  virtual std::optional<emulator::Counts> ReadCounts() = 0;
  virtual ViolationSummary TakeViolations() = 0;

 protected:
  // Sets whether this thread's driver calls are counted. Returns the previous value.
  using SetCounting = bool (*)(bool);
  explicit Testbed(SetCounting set_counting) : set_counting_(set_counting) {}
  virtual void WriteBlock(const Block& block, CUstream stream) = 0;

 private:
  auto SuspendCounting();

  SetCounting set_counting_;
  internal::Context context_{0};
  internal::ContextScope scope_{context_};
  std::vector<CUstream> streams_;
  std::mutex events_mutex_;
  std::vector<CUevent> events_;
  std::vector<CUevent> free_events_;
  std::atomic<unsigned> block_count_ = 0;
};

}  // namespace millpond::bench
