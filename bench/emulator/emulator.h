// The control interface of the emulator, for tests and the replayer. All other code uses the
// emulator through libcuda.so.1, the runtime, NVML, cuBLAS and cuDNN.
#pragma once

#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace millpond::emulator {

enum class VirtualMemory { kSupported, kUnsupported, kAdvertisedButFailing };

// With kFailsAtSetAccess, as under WSL2, the device attribute is 1 and cuMemCreate accepts the
// flag.
enum class GpuDirectRdma { kSupported, kUnsupported, kFailsAtSetAccess };

// A process needs an IMEX channel to create handles of type CU_MEM_HANDLE_TYPE_FABRIC.
enum class FabricHandles { kUnsupported, kSupported, kNoImexChannel };

// How NVML reports processes.
enum class Deployment {
  kHost,
  kPidNamespace,  // By the host's process ids, which differ from getpid().
  kMig,           // Each device is an instance. An unprivileged caller cannot query its parent.
  kMps,           // In the list of MPS clients, and not in that of compute processes.
};

// The source of the memory calls' modelled times: measured on an H100, or published for an A100.
enum class PriceTable { kH100, kA100 };

// A convolution algorithm of the emulated cuDNN.
struct Algorithm {
  int number = 0;  // Its enumerator in the legacy API.
  std::size_t workspace_bytes = 0;
  double microseconds = 0;
  bool is_deterministic = true;
  int build_status = 0;  // The status of finalizing its plan, which can fail.
};

// Parameters of the emulated cuBLAS, cuDNN and NCCL. The sizes are estimates; the GPU check
// measures those of the handles.
struct LibraryModel {
  std::size_t cublas_handle_bytes = std::size_t{64} << 20;
  std::size_t cudnn_handle_bytes = std::size_t{8} << 20;
  std::size_t communicator_bytes = std::size_t{64} << 20;
  std::size_t convolution_kernel_bytes = std::size_t{128} << 20;  // Allocated on first use.
  std::size_t cudnn_version = 91'900;
  std::size_t cudnn_cuda_version = 13'000;
  std::vector<Algorithm> algorithms;  // If not empty, replaces the modelled list for every shape.
};

struct Config {
  std::size_t capacity = std::size_t{80} << 30;  // Bytes per device.
  int devices = 1;
  std::size_t context_bytes = 0;
  VirtualMemory virtual_memory = VirtualMemory::kSupported;
  std::size_t max_reservation_bytes = SIZE_MAX;
  bool spills_to_host = false;  // As under WDDM: an allocation never fails.
  bool reports_processes = true;
  Deployment deployment = Deployment::kHost;
  bool supports_peer_access = true;
  GpuDirectRdma gpu_direct_rdma = GpuDirectRdma::kSupported;
  FabricHandles fabric_handles = FabricHandles::kUnsupported;
  LibraryModel libraries;

  // Work completes `lag` ticks after it is enqueued. With `seed`, the delay is random in [0, 2 *
  // lag].
  std::uint64_t lag = 64;
  std::optional<std::uint64_t> seed = std::nullopt;
  // Whether cuMemSetAccess and cuMemUnmap synchronize the device, which CUDA permits.
  bool mapping_blocks = false;
  std::chrono::milliseconds deadlock_timeout{5000};

  // If false, race detection is off, and stream and event calls do not take the emulator's lock.
  bool checks = true;
  // Set by `millpond run --emulate`. Launches and queries advance the clock. A kernel's accesses
  // are unknown, so each launch zeroes all device memory.
  bool runs_a_program = false;
  // Whether events stay valid, and completed, after Reset. PyTorch's allocator never destroys its
  // events.
  bool events_survive_reset = false;
  PriceTable prices = PriceTable::kH100;
  bool supports_host_pages = true;         // cuMemCreate with a host location.
  std::size_t pinned_capacity = SIZE_MAX;  // For pinned memory and host-backed pages together.
  // If false, copies move no bytes, so that a benchmark measures only its caller's work.
  bool copies_contents = true;
};

struct Counts {
  std::uint64_t calls = 0;
  std::uint64_t memory_calls = 0;  // Malloc, free, create, map, set-access, unmap and release.
  std::uint64_t host_syncs = 0;
  std::uint64_t stream_waits = 0;
  std::uint64_t event_records = 0;
  std::uint64_t stream_queries = 0;  // cuStreamIsCapturing and cuStreamGetId.
  double modelled_microseconds = 0;  // The total for the memory calls.
  std::uint64_t host_copies = 0;     // Copies between host and device addresses.
  std::uint64_t host_copy_bytes = 0;
};

struct Usage {
  std::size_t held_bytes = 0;
  std::size_t peak_held_bytes = 0;
  std::size_t reserved_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t library_bytes = 0;  // Not included in `held_bytes`.
  std::size_t pinned_bytes = 0;
  std::size_t events = 0;
  bool has_context = false;
};

struct ProcessUsage {
  int pid = 0;
  std::size_t bytes = 0;
};

enum class ViolationKind {
  kRace,           // Two streams access the same physical bytes without ordering.
  kOverlap,        // Two allocated blocks share physical bytes.
  kAliasedAccess,  // A page is in use through two addresses.
  kUnmapInUse,     // Memory is unmapped while pending work or an allocated block uses it.
  kBadAddress,     // Work accesses an address that is unmapped or inaccessible.
  kInvalidHandle,
  kIllegalCall,  // A call that the CUDA documentation prohibits.
  kDeadlock,
  kUnannouncedCapture,  // Work is captured on a stream that is attached to a pool.
};

struct Violation {
  ViolationKind kind = ViolationKind::kRace;
  std::string description;
};

// An emulated kernel: it accesses `bytes` at `address` and computes nothing. To model a collective,
// it sets `start_signal` when it starts and does not complete until `wait_signal` is set. 0 means
// no signal.
struct Kernel {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  bool writes = false;
  std::uint64_t start_signal = 0;
  std::uint64_t wait_signal = 0;
  double microseconds = 0;  // The duration that cuEventElapsedTime reports.
  bool is_copy = false;     // A copy needs no access rights and zeroes no other memory.
  // If set, the kernel does not complete until this returns true.
  std::function<bool()> can_complete = nullptr;
};

// All methods are thread-safe.
class Emulator {
 public:
  // Replaces all emulator state, which invalidates every existing handle.
  virtual void Reset(const Config& config) = 0;

  // The device's clock, which only the caller advances.
  virtual std::atomic<std::uint64_t>& clock() = 0;
  virtual CUresult Launch(CUstream stream, const Kernel& kernel) = 0;
  virtual void SetSignal(std::uint64_t signal) = 0;
  // Returns the number of threads that are blocked in a synchronizing call.
  virtual int CountWaiters() = 0;

  // Report to the race detector that an allocator has allocated or freed a block.
  virtual void BeginBlock(std::uintptr_t address, std::size_t bytes) = 0;
  virtual void EndBlock(std::uintptr_t address, std::size_t bytes) = 0;

  // Access one byte of device memory immediately, without race detection.
  virtual void WriteByte(std::uintptr_t address, std::uint8_t value) = 0;
  virtual std::uint8_t ReadByte(std::uintptr_t address) = 0;

  // Sets whether this thread's calls are counted and subject to FailCall. Returns the previous
  // value.
  virtual bool SetCounting(bool counts) = 0;
  // Makes the `nth` counted call from now return `error`, and all later calls if `persists`. `nth`
  // = 0 disables fault injection.
  virtual void FailCall(std::uint64_t nth, CUresult error, bool persists) = 0;
  virtual void RaiseStickyError(int device, CUresult error) = 0;
  virtual void SetOtherProcessBytes(int device, std::size_t bytes) = 0;
  // Emulates the driver's deinitialization at process exit. Any later call is a violation.
  virtual void ShutDown() = 0;

  // For the emulated libraries. These act on the current context's device, which FreeLibraryMemory
  // synchronizes.
  virtual const LibraryModel& GetLibraryModel() = 0;
  virtual bool IsProgramMode() = 0;
  // Counts a library call. Returns true if it must fail, as after FailCall.
  virtual bool ShouldFailLibraryCall() = 0;
  virtual CUresult AllocateLibraryMemory(std::size_t bytes) = 0;
  virtual void FreeLibraryMemory(std::size_t bytes) = 0;
  virtual CUresult LoadConvolutionKernels() = 0;

  virtual Counts ReadCounts() = 0;
  virtual Usage ReadUsage(int device) = 0;
  // Returns this process's usage for NVML, or nullopt if `reports_processes` is false.
  virtual std::optional<std::size_t> ReadProcessBytes(int device) = 0;
  virtual std::vector<ProcessUsage> ListOtherProcesses(int device) = 0;
  virtual Deployment GetDeployment() = 0;
  virtual std::uint64_t CountViolations() = 0;
  // Returns the first violations and resets the count, so that they no longer fail `millpond run`.
  virtual std::vector<Violation> TakeViolations() = 0;

 protected:
  ~Emulator() = default;
};

// Loads the emulated libraries, so that a later dlopen of the driver resolves to the emulator.
Emulator& Load();

}  // namespace millpond::emulator

extern "C" __attribute__((visibility("default"))) millpond::emulator::Emulator* MillpondEmulator();
