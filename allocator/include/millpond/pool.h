#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "millpond/client.h"
#include "millpond/device.h"
#include "millpond/error.h"
#include "millpond/event.h"
#include "millpond/export.h"
#include "millpond/graph_pool.h"
#include "millpond/options.h"
#include "millpond/registration.h"
#include "millpond/snapshot.h"
#include "millpond/statistics.h"
#include "millpond/stream.h"
#include "millpond/suspend.h"

namespace millpond {
namespace internal {
class PoolImpl;
}

/// Called when a request would otherwise fail, to free about `bytes`, and called again as long as
/// it frees memory. It runs with no lock held, and may allocate, free and throw.
using PressureCallback = std::function<void(std::size_t bytes)>;
/// Called for each Event with no lock held, on a thread that called the pool or on one of
/// Millpond's background threads. It must not throw.
using Observer = std::function<void(const Event&)>;

/// Selects the events that an Observer receives.
enum class Detail {
  kEveryCall,   ///< All events.
  kMemoryOnly,  ///< Only kGrow, kRelease and kOutOfMemory. Adds no cost to cache hits.
};

/// Registers `callback` with every current and future pool of the process. It runs after a pool's
/// own callbacks. Does not initialize CUDA.
MILLPOND_EXPORT Registration OnPressure(PressureCallback callback);

/// Declares that every graph capture in this process is passed to Pool::AnnounceCapture before it
/// begins. The background thread may then record context-wide events, without which an idle pool
/// with `allow_unrecorded_uses` releases its cache only at its next call. `millpond run` calls
/// this. Does not initialize CUDA.
MILLPOND_EXPORT void DeclareAllCapturesAnnounced();

/// Returns the call stack that allocated `block`, one frame per line and innermost first, or an
/// empty string. It runs on the thread whose request failed, with no lock held.
using StackProvider = std::function<std::string(const void* block)>;

/// Adds call stacks to the `oom_snapshot` files of every pool. Does not initialize CUDA.
MILLPOND_EXPORT Registration RegisterStackProvider(StackProvider provider);

/// The process's totals for one device's memory, or for its pinned host memory.
struct UsageSummary {
  Device device{0};
  Memory memory = Memory::kDevice;
  std::size_t pool_count = 0;  ///< Pools that were used, including destroyed ones.
  std::uint64_t allocations = 0;
  std::uint64_t failures = 0;
  /// These peaks, and each client's peak, are the maximum over the pools.
  std::size_t peak_live_bytes = 0;
  std::size_t peak_held_bytes = 0;
  std::vector<ClientUsage> clients;
};

/// Returns the totals of each device. Does not initialize CUDA, and may be called during exit.
MILLPOND_EXPORT std::vector<UsageSummary> SummarizeUsage();

/// The export mechanism that a block from Pool::AllocateShareable supports.
enum class Sharing {
  kIpc,         ///< A cuMemAlloc allocation, for cudaIpcGetMemHandle.
  kDescriptor,  ///< One exportable cuMemCreate handle, for ncclCommRegister and RDMA.
};

/// A stream-ordered caching allocator for one device. Every method is thread-safe, preserves the
/// calling thread's current device, and reports failure by throwing Error.
class MILLPOND_EXPORT Pool {
 public:
  /// Returns the process-wide pool of `device`. The first call creates it with the options from
  /// MILLPOND_OPTIONS and UpdateDefaultOptions.
  static Pool& Default(Device device = Device::Current());
  /// Returns the default pool of `device`, or null if it does not exist yet. Does not initialize
  /// CUDA.
  static Pool* FindDefault(Device device);
  /// Applies UpdateOptions(text) to every current and future default pool. Creates no pool.
  static void UpdateDefaultOptions(std::string_view text);

  explicit Pool(Device device, const Options& options = Options::FromEnvironment());
  Pool(Device device, Memory memory, const Options& options = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Waits for the work that uses freed blocks, then releases all memory, including allocated
  /// blocks. If a CUDA graph still uses a block, the release is deferred until the graph has been
  /// destroyed and another pool runs out of memory.
  ~Pool();

  /// Returns a block of `bytes`, aligned to kAlignment, that work enqueued on `stream` after this
  /// call may use. Returns null if `bytes` is 0. Throws OutOfMemory once every SlowPathStage has
  /// failed. `client` attributes the block in clients().
  [[nodiscard]] void* Allocate(std::size_t bytes, Stream stream);
  [[nodiscard]] void* Allocate(std::size_t bytes, Stream stream, Client client);

  /// The equivalent of cudaMalloc: returns a block that any stream may use immediately. If blocks
  /// passed to FreeAfterDevice could satisfy the request, it may synchronize the device instead of
  /// growing the pool.
  [[nodiscard]] void* AllocateForAnyStream(std::size_t bytes, Client client = {});
  /// The equivalent of cudaFree, but does not block: the block is reused only after all work
  /// enqueued on the pool's device so far has completed. It records a context-wide event, so an
  /// open graph capture must have been passed to AnnounceCapture or have called a pool.
  void FreeAfterDevice(void* pointer);
  /// Synchronizes the device and returns true. Returns false without synchronizing if that could
  /// invalidate an open graph capture.
  bool AwaitDevice();

  /// Like Allocate, for optional memory such as a larger workspace: returns null instead of running
  /// pressure callbacks, blocking the host or growing into Options::headroom.
  [[nodiscard]] void* TryAllocate(std::size_t bytes, Stream stream);

  /// Returns a block that is exactly one driver allocation, and is never remapped or reused. Close
  /// its exports and registrations before freeing it.
  [[nodiscard]] void* AllocateShareable(std::size_t bytes, Stream stream, Sharing sharing);

  /// Allocates the free range of `bytes` at `pointer`. Throws kInvalidPointer unless the whole
  /// range is free and immediately reusable on `stream`.
  void AllocateAt(void* pointer, std::size_t bytes, Stream stream);

  /// Frees a block in stream order: work already enqueued on `stream` may still use it. As with
  /// cudaFreeAsync, the caller must order `stream` after the allocation and after every use that
  /// was not passed to RecordUse. A null `pointer` is ignored.
  void Free(void* pointer, Stream stream);
  /// Like Free, for destructors. If the driver rejects `stream`, the block is still freed, and is
  /// reused only after a device synchronization. Rethrows the driver's error if that would not
  /// cover every use: for pinned memory, with peer access, or during a graph capture.
  void FreeWithDeviceFallback(void* pointer, Stream stream);

  /// Binds a block to `stream`, so that it can be freed after the stream is destroyed:
  /// Free(pointer) then makes no driver call on the stream. Unless `stream` is attached, other
  /// streams reuse the block only after a device synchronization.
  void Bind(void* pointer, Stream stream);
  /// Frees a block that was passed to Bind or allocated from a PrivatePool. Throws kInvalidArgument
  /// for any other block.
  void Free(void* pointer);

  /// Records that `stream` also uses the block, like PyTorch's record_stream. The block is not
  /// reused until the work enqueued on `stream` before the free has completed. The stream must
  /// outlive the block.
  void RecordUse(void* pointer, Stream stream);

  /// Removes all driver calls from cache hits on `stream`. The caller must destroy the registration
  /// before the stream, and call AnnounceCapture for every graph capture that the stream begins or
  /// joins.
  Registration Attach(Stream stream);

  /// Notifies the pool that `stream` is about to begin or join a graph capture. Keep the
  /// registration until the capture ends. Required for attached streams. For any stream, it
  /// suspends the pools' context-wide operations, which would invalidate the capture.
  Registration AnnounceCapture(Stream stream);
  /// The same, and the capture allocates from `shared`.
  Registration AnnounceCapture(Stream stream, const GraphPool& shared);

  /// Makes all current and future blocks of this pool accessible to kernels on `peer`.
  void EnablePeerAccess(Device peer);

  /// Returns a ticket, a short string that another process of the same user on this machine passes
  /// to Import to map the allocated block at `pointer`. Keep the block allocated, and this process
  /// running, until the importers have finished with it.
  std::string Export(void* pointer);
  /// Maps an exported block and returns its address. Destroying the last copy synchronizes the
  /// device and unmaps its pages, unless other imported blocks share them. Throws if the block has
  /// been freed, its pool has been destroyed, or the exporter does not respond within 5 seconds.
  std::shared_ptr<void> Import(std::string_view ticket);
  /// Like Import, for a caller that waits for its own work on the block before it destroys the last
  /// copy. The device is then synchronized only if a page is unmapped.
  std::shared_ptr<void> ImportUnsynchronized(std::string_view ticket);

  /// Releases cached memory to the driver until at most `keep_bytes` are reserved. Skips blocks
  /// that queued work still uses. Returns the bytes released.
  std::size_t Trim(std::size_t keep_bytes = 0);

  /// Waits for the work that uses freed blocks, then releases all cached memory to the driver.
  /// Returns the bytes released.
  std::size_t EmptyCache();

  /// Tags the blocks that the calling thread allocates until the registration ends. Blocks with
  /// different tags share no device page. The innermost scope applies, and the empty string means
  /// no tag. A pool supports 126 tags.
  Registration TagAllocations(std::string_view tag);

  /// Synchronizes the device, copies the allocated blocks to host memory and releases their pages,
  /// the cache and idle library handles. Addresses stay valid, so graphs can be launched again
  /// after Resume. Until then no work may access the blocks, allocating with a suspended tag throws
  /// kInvalidArgument, and freeing is allowed. Tags that are already suspended stay as they are.
  ///
  /// Throws kInvalidArgument during a graph capture or without virtual memory management, and
  /// kOutOfMemory if the host has too little memory: nothing is suspended then. After any other
  /// error the data is intact too: repeat the call, or call Resume.
  SuspendResult Suspend(const SuspendOptions& options = {});
  /// Synchronizes the device, and restores suspended blocks at their addresses. It reclaims memory
  /// as Allocate does. If it throws, the tags stay suspended and the call can be repeated.
  void Resume(const ResumeOptions& options = {});

  /// Call it before cudaDeviceReset, after destroying all attachments and graphs. Releases the
  /// cache, and frees the blocks in cuMemAlloc segments, which the reset would destroy. Blocks in
  /// mapped pages stay valid. Unless this throws, the pool is usable after the reset.
  void PrepareForReset();

  /// Ensures that `bytes` of device memory are free, for code that allocates directly from the
  /// driver. As needed, it releases cache, runs pressure callbacks and asks other processes to
  /// release their cache. Throws OutOfMemory if that does not suffice.
  void MakeRoom(std::size_t bytes);

  /// Atomically changes the options named in `text`, such as "limit=8GiB", and keeps the others. A
  /// pool above a new limit releases its cache immediately, and shrinks further as blocks are
  /// freed. `debug` can change only while the pool has no reserved memory.
  void UpdateOptions(std::string_view text);
  /// The same for a change that depends on the current options: `get_text` receives them and
  /// returns the text. It runs under a lock, so it must not call a pool.
  void UpdateOptions(const std::function<std::string(const Options&)>& get_text);

  /// Replaces every option. A bare braced list deduces no T, and fails to compile.
  template <typename T = const Options>
  void SetOptions(T&& options) {
    static_assert(!std::is_same_v<T, const Options>,
                  "SetOptions({...}) would reset every option that the list omits, including "
                  "limit. Call UpdateOptions(\"name=value\") to keep them, or "
                  "SetOptions(Options{...}) to reset them.");
    ReplaceOptions(std::forward<T>(options));
  }

  /// Enables `allow_unrecorded_uses` unless the user has set it explicitly. For adapters of
  /// frameworks whose programs do not call RecordUse.
  void AllowUnrecordedUsesByDefault();

  /// Registers a callback for this pool. Callbacks run in the order of registration.
  Registration OnPressure(PressureCallback callback);
  /// Registers an observer. The default `detail` is Detail::kEveryCall.
  Registration Observe(Observer observer);
  Registration Observe(Observer observer, Detail detail);
  /// Records the allocated blocks and all later calls as a trace, for `millpond replay`. Throws
  /// kInvalidArgument if `path` exists or cannot be created.
  Registration Record(const std::filesystem::path& path);

  Device device() const;
  Options options() const;
  Statistics statistics() const;
  Snapshot snapshot() const;
  /// Returns the usage of each client that has allocated from this pool. Blocks without a client
  /// are omitted.
  std::vector<ClientUsage> clients() const;
  /// Returns the allocated block that starts at `pointer`, or nullopt if this pool has none.
  std::optional<BlockInfo> Find(const void* pointer) const;
  /// Returns what one request can use, unless another thread or process allocates first.
  AvailableMemory ReadAvailableMemory();
  /// Returns the total of ReadAvailableMemory without the headroom. A request of this size
  /// succeeds.
  std::size_t ReadObtainableBytes();
  /// Resets each peak statistic to its current value.
  void ResetPeaks();

 private:
  friend class Libraries;
  friend class PrivatePool;
  void ReplaceOptions(const Options& options);

  std::shared_ptr<internal::PoolImpl> impl_;
};

}  // namespace millpond
