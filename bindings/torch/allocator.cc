// Implements PyTorch's CUDAAllocator interface.
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "library_errors.h"
#include "per_device_allocator.h"
#include "python_api.h"

namespace millpond::torch {
namespace {

struct Checkpoint : caching::AllocatorState {
  MempoolId_t id = kNoPool;
  std::vector<std::pair<void*, BlockEntry>> blocks;
  std::shared_ptr<caching::AllocatorState> native_state;  // Null unless the pool is native.
};

// In that library, only the NCCL process groups take snapshots.
bool IsInTorchCudaLibrary(const void* address) {
  Dl_info module{};
  return dladdr(address, &module) != 0 && module.dli_fname != nullptr &&
         std::string_view(module.dli_fname).ends_with("/libtorch_cuda.so");
}

void DeleteBlock(void* pointer);

// NOLINTBEGIN(modernize-use-override)
class Allocator final : public caching::CUDAAllocator {
 public:
  explicit Allocator(CUDAAllocator& native) : shared_{native} {
    shared_.is_caching = !c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false);
  }

  std::vector<millpond_pool*> ListInitializedPools() {
    std::vector<millpond_pool*> pools;
    for (const auto& device_allocator : device_allocators_) {
      if (device_allocator->is_initialized()) pools.push_back(device_allocator->pool());
    }
    return pools;
  }
  std::string FormatStack(const void* block) { return shared_.history.FormatStack(block); }

  // `predicate` decides whether the native allocator serves a new graph pool or MemPool.
  void SetNativePoolPredicate(bool (*predicate)()) { native_pool_predicate_ = predicate; }
  // From now on, the native allocator also serves the default pool.
  void UseNativeByDefault() {
    if (shared_.native.name() != "native") return;
    shared_.is_native_default = true;
    if (initialized()) TrackNativeSegments();
  }
  void ReleaseNativeCache() {
    for (const auto& device_allocator : device_allocators_) device_allocator->ReleaseNativeCache();
  }

  std::string name() override { return "millpond"; }
  bool initialized() override { return device_count_ > 0; }

  void init(int device_count) override {
    if (initialized()) return;
    shared_.native.init(device_count);
    for (int i = 0; i < device_count; ++i)
      device_allocators_.push_back(std::make_unique<PerDeviceAllocator>(i, shared_));
    device_count_ = static_cast<DeviceIndex>(device_count);
    if (shared_.is_native_default) TrackNativeSegments();
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const DeviceIndex device = GetCurrentDevice();
    return MakeDataPtr(AllocateOnCurrentStream(device, bytes), device);
  }
  void* raw_alloc(std::size_t bytes) override {
    return AllocateOnCurrentStream(GetCurrentDevice(), bytes);
  }
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    const DeviceIndex device = GetCurrentDevice();
    if (bytes == 0) return nullptr;
    PerDeviceAllocator& device_allocator = GetDeviceAllocator(device);
    if (stream == nullptr || device_allocator.attachments().IsAttached(stream))
      return device_allocator.Allocate(bytes, stream, true);
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    return device_allocator.Allocate(
        bytes, stream,
        current.stream() == stream &&
            device_allocator.attachments().Attach(device_allocator.pool(), current));
  }

  // Methods without `override` exist in only some versions of PyTorch.
  // NOLINTBEGIN(clang-diagnostic-inconsistent-missing-override)
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) {
    const DeviceIndex device = GetCurrentDevice();
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    const auto target = GetDeviceAllocator(device).mem_pools().FindRoute(stream);
    if (bytes > 0)
      GetDeviceAllocator(device).AllocateAt(address, bytes, stream, target ? target->id : kNoPool);
    return MakeDataPtr(bytes > 0 ? address : nullptr, device);
  }

  c10::DeleterFnPtr raw_deleter() const override { return DeleteBlock; }
  void raw_delete(void* pointer) override {
    if (pointer == nullptr || is_forked_child) return;
    if (!TryEachDevice(
            [&](PerDeviceAllocator& device_allocator) { return device_allocator.Free(pointer); }))
      ThrowInvalidPointer(pointer);
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    // Imported and external memory has a different deleter.
    if (data.get() == nullptr || data.get_deleter() != DeleteBlock) return;
    if (!TryEachDevice([&](PerDeviceAllocator& device_allocator) {
          return device_allocator.RecordUse(data.get(), stream);
        }))
      ThrowInvalidPointer(data.get());
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  void enable(bool value) override { shared_.is_caching = value; }
  bool isEnabled() const override { return shared_.is_caching; }
  double getMemoryFraction(DeviceIndex device) override {
    return GetDeviceAllocator(device).fraction();
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    GetDeviceAllocator(device).SetFraction(fraction);
  }

  void emptyCache(MempoolId_t id) override {
    for (const auto& device_allocator : device_allocators_) device_allocator->EmptyCache(id);
  }

  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    std::size_t bytes = 0;
    CheckStatus(millpond_read_obtainable_bytes(GetDeviceAllocator(device).pool(), &bytes));
    *largest = std::max(*largest, bytes);
  }

  void* getBaseAllocation(void* pointer, std::size_t* size) override {
    const BlockEntry entry = *FindOwner(pointer).block_tracker().Find(pointer);
    if (entry.origin == BlockOrigin::kNative)
      return shared_.native.getBaseAllocation(pointer, size);
    if (size != nullptr) *size = RoundSize(entry.requested);
    return pointer;
  }

  // Statistics and history.

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    return GetDeviceAllocator(device).ReadStats();
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    GetDeviceAllocator(device).ResetAccumulatedStats();
  }
  void resetPeakStats(DeviceIndex device) override { GetDeviceAllocator(device).ResetPeaks(); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(
      DeviceIndex /*device*/) override {
    return {};
  }

  caching::SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    // The native snapshot supplies PyTorch's settings and the segments of natively served pools.
    caching::SnapshotInfo snapshot{};
    if (shared_.native.name() == "native")
      snapshot = shared_.native.snapshot(id, /*include_traces=*/false);
    snapshot.device_traces.clear();
    // NCCL would register each segment, and keep using its pages after Millpond has released them.
    if (IsInTorchCudaLibrary(__builtin_return_address(0))) return snapshot;
    for (const auto& device_allocator : device_allocators_)
      device_allocator->AddToSnapshot(snapshot, id, include_traces);
    if (include_traces) snapshot.external_annotations = shared_.history.ListAnnotations();
    for (caching::SegmentInfo& segment : snapshot.segments) {
      auto* address = reinterpret_cast<const char*>(segment.address);
      for (caching::BlockInfo& block : segment.blocks) {
        block.context_when_allocated =
            shared_.history.Find(std::exchange(address, address + block.size));
        if (!segment.context_when_allocated)
          segment.context_when_allocated = block.context_when_allocated;
      }
    }
    return snapshot;
  }

  bool isHistoryEnabled() override { return shared_.history.is_enabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn gather, std::size_t max_entry_count,
                     caching::RecordContext context_level, bool should_clear,
                     const std::vector<std::string>& skipped_actions) override {
    shared_.history.Configure(enabled, gather, max_entry_count, context_level, should_clear,
                              skipped_actions);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    shared_.history.Annotate(metadata);
  }
  void pushCompileContext(std::string& name) override {
    History::thread_labels().compile_contexts.push_back(name);
  }
  void popCompileContext() override {
    if (auto& contexts = History::thread_labels().compile_contexts; !contexts.empty())
      contexts.pop_back();
  }
  bool supportsUserMetadata() { return true; }
  void setUserMetadata(const std::string& metadata) override {
    History::thread_labels().metadata = metadata;
  }
  std::string getUserMetadata() override { return History::thread_labels().metadata; }
  Context getContextForPointer(const void* pointer) { return shared_.history.Find(pointer); }

#if MILLPOND_TORCH_IS_AT_LEAST(14)
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    PerDeviceAllocator& device_allocator = FindOwner(pointer);
    const BlockEntry block = *device_allocator.block_tracker().Find(pointer);
    History& history = shared_.history;
    TraceEntry entry = history.MakeEntry(
        {TraceEntry::ANNOTATE, device_allocator.index(), reinterpret_cast<std::size_t>(pointer),
         block.requested, block.stream, block.pool},
        history.GatherContext(caching::RecordContext::ALLOC));
    entry.user_metadata_ = metadata;
    history.Record(entry);
  }
#endif

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    shared_.history.AddTracker(std::move(tracker));
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    const std::lock_guard lock(shared_.observers_mutex);
    shared_.oom_observers.push_back(std::move(observer));
  }
  // Millpond never rejects a request preemptively, so the observer is never called.
  void attachOomRejectionObserver(
      std::function<void(std::int64_t, std::size_t, std::size_t, std::size_t)> /*observer*/) {
  }  // NOLINT(performance-*)
  // NOLINTEND(clang-diagnostic-inconsistent-missing-override)

  // Graph pools and MemPools.

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, MemPools::Filter filter) override {
    PerDeviceAllocator& device_allocator = GetDeviceAllocator(device);
    device_allocator.mem_pools().BeginRoute(device_allocator.pool(), id, filter,
                                            IsNewPoolNative(device, id));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    GetDeviceAllocator(device).mem_pools().EndRoute(id);
    GetDeviceAllocator(device).native_pools().FreeDeferredBlocks();
  }
#if MILLPOND_TORCH_IS_AT_LEAST(13)
  void markCaptureBegin(DeviceIndex device) override { shared_.native.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { shared_.native.markCaptureEnd(device); }
#endif
  void releasePool(DeviceIndex device, MempoolId_t id) override {
    GetDeviceAllocator(device).mem_pools().Release(id);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return GetDeviceAllocator(device).mem_pools().GetUseCount(id);
  }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> source) override {
    if (source != nullptr) TrackNativeSegments();
    const bool is_native = source != nullptr || IsNewPoolNative(device, id);
    GetDeviceAllocator(device).mem_pools().Retain(GetDeviceAllocator(device).pool(), id, is_native,
                                                  std::move(source));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use_on_oom) override {
    GetDeviceAllocator(device).mem_pools().SetUseOnOom(id, use_on_oom);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    TrackNativeSegments();
    GetDeviceAllocator(device).mem_pools().SetNoSplit(id);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    const auto blocks = GetDeviceAllocator(device).block_tracker().List(id);
    return blocks.size() == expected.size() && std::ranges::all_of(blocks, [&](const auto& block) {
             return expected.contains(block.first);
           });
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t id) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->id = id;
    if (GetDeviceAllocator(device).mem_pools().Find(id).private_pool == nullptr)
      checkpoint->native_state = shared_.native.getCheckpointState(device, id);
    checkpoint->blocks = GetDeviceAllocator(device).block_tracker().List(id);
    return checkpoint;
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint != nullptr, "The checkpoint was not created by Millpond.");
    PerDeviceAllocator& device_allocator = GetDeviceAllocator(device);
    if (checkpoint->native_state != nullptr)
      return RestoreNativeCheckpoint(device_allocator, *checkpoint);
    caching::CheckpointDelta delta;
    for (const auto& [pointer, entry] : device_allocator.block_tracker().List(
             device_allocator.mem_pools().Find(checkpoint->id).id)) {
      device_allocator.Free(pointer);
      delta.ptrs_freed.push_back(pointer);
    }
    for (const auto& [pointer, entry] : checkpoint->blocks) {
      device_allocator.AllocateAt(pointer, entry.requested, entry.stream, entry.pool);
      delta.dataptrs_allocd.push_back(MakeDataPtr(pointer, device));
    }
    return delta;
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex device, DeviceIndex to_access) override {
    CheckStatus(millpond_enable_peer_access(GetDeviceAllocator(to_access).pool(), device));
    if (uses_native_) shared_.native.enablePeerAccess(device, to_access);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device,
                          std::size_t bytes, cudaStream_t stream, bool p2p_enabled) override {
    if (p2p_enabled || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    PerDeviceAllocator& device_allocator = FindOwner(pointer);
    const BlockOrigin origin = device_allocator.block_tracker().Find(pointer)->origin;
    if (origin == BlockOrigin::kNative) return shared_.native.shareIpcHandle(pointer);
    std::array<char, MILLPOND_TICKET_SIZE> ticket{};
    CheckStatus(millpond_export(device_allocator.GetPoolForOrigin(origin), pointer, ticket.data()));
    return {0, ticket.data()};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!handle.starts_with(MILLPOND_TICKET_START))
      return shared_.native.getIpcDevPtr(std::move(handle));
    void* pointer = nullptr;
    millpond_registration* mapping = nullptr;
    // PyTorch synchronizes the tensor's stream before it releases an imported block.
    CheckStatus(millpond_import_unsynchronized(GetDeviceAllocator(GetCurrentDevice()).pool(),
                                               handle.c_str(), &pointer, &mapping));
    return {pointer, [mapping](void*) { millpond_unregister(mapping); }};
  }

  // A forked child must not free: it may have inherited locked mutexes, and the parent owns the
  // blocks.
  static inline bool is_forked_child = false;

 private:
  static DeviceIndex GetCurrentDevice() {
    DeviceIndex device = 0;
    if (const cudaError_t error = c10::cuda::GetDevice(&device)) C10_CUDA_CHECK(error);
    return device;
  }
  static c10::DataPtr MakeDataPtr(void* pointer, DeviceIndex device) {
    return {pointer, pointer, DeleteBlock, {c10::kCUDA, device}};
  }
  [[noreturn]] static void ThrowInvalidPointer(const void* pointer) {
    TORCH_CHECK(false, "invalid device pointer: ", pointer);
  }

  PerDeviceAllocator& GetDeviceAllocator(DeviceIndex device) {
    TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", int{device},
                ": did you call init?");
    return *device_allocators_[device];
  }

  void* AllocateOnCurrentStream(DeviceIndex device, std::size_t bytes) {
    if (bytes == 0) return nullptr;
    PerDeviceAllocator& device_allocator = GetDeviceAllocator(device);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    return device_allocator.Allocate(
        bytes, stream.stream(),
        device_allocator.attachments().Attach(device_allocator.pool(), stream));
  }

  // Calls `attempt` for each device until it returns true, starting with the last that did.
  template <typename Try>
  bool TryEachDevice(const Try& attempt) {
    const DeviceIndex first = last_device_.load(std::memory_order_relaxed);
    if (device_count_ > 0 && attempt(*device_allocators_[first])) return true;
    for (DeviceIndex device = 0; device < device_count_; ++device) {
      if (device == first || !attempt(*device_allocators_[device])) continue;
      last_device_ = device;
      return true;
    }
    return false;
  }

  PerDeviceAllocator& FindOwner(const void* pointer) {
    for (const auto& device_allocator : device_allocators_) {
      if (device_allocator->block_tracker().Find(pointer)) return *device_allocator;
    }
    ThrowInvalidPointer(pointer);
  }

  // The predicate can take the GIL, so no lock is held.
  bool IsNewPoolNative(DeviceIndex device, MempoolId_t id) {
    const auto predicate = native_pool_predicate_.load();
    if (GetDeviceAllocator(device).mem_pools().GetUseCount(id) > 0 ||
        shared_.native.name() != "native")
      return false;
    // Millpond reuses a block that another stream has used only after the capture.
    const bool is_native = shared_.is_native_default ||
                           caching::CUDAAllocatorConfig::graph_capture_record_stream_reuse() ||
                           (predicate != nullptr && predicate());
    if (is_native) TrackNativeSegments();
    return is_native;
  }

  caching::CheckpointDelta RestoreNativeCheckpoint(PerDeviceAllocator& device_allocator,
                                                   const Checkpoint& checkpoint) {
    const DeviceIndex device = device_allocator.index();
    caching::CheckpointDelta delta =
        shared_.native.setCheckpointPoolState(device, checkpoint.native_state);
    device_allocator.ReplaceNativeBlocks(checkpoint.id, checkpoint.blocks);
    for (c10::DataPtr& data : delta.dataptrs_allocd)
      data = MakeDataPtr(data.release_context(), device);
    return delta;
  }

  void TrackNativeSegments() {
    if (uses_native_.exchange(true)) return;
    shared_.native.attachAllocatorTraceTracker([this](const TraceEntry& entry) {
      if (entry.action_ < TraceEntry::SEGMENT_ALLOC || entry.action_ > TraceEntry::SEGMENT_UNMAP)
        return;
      constexpr std::size_t kSmallSegment = std::size_t{2} << 20;
      GetDeviceAllocator(entry.device_)
          .RecordMemoryEvent({entry.action_, entry.device_, entry.addr_, entry.size_,
                              static_cast<cudaStream_t>(entry.stream_), entry.mempool_},
                             entry.size_ <= kSmallSegment, /*is_native=*/true);
    });
  }

  SharedState shared_;
  std::vector<std::unique_ptr<PerDeviceAllocator>> device_allocators_;
  std::atomic<DeviceIndex> device_count_ = 0;
  std::atomic<DeviceIndex> last_device_ = 0;
  std::atomic<bool> uses_native_ = false;
  std::atomic<bool (*)()> native_pool_predicate_ = nullptr;
};
// NOLINTEND(modernize-use-override)

// Never destroyed: tensors are freed until the process ends.
Allocator* installed_allocator = nullptr;

void DeleteBlock(void* pointer) { installed_allocator->raw_delete(pointer); }

const char* ProvideStack(void* /*context*/, const void* block) {
  // A request that fails inside a CUDA library may hold a lock that the GIL's owner is waiting for.
  if (!IsPythonLoaded()) return nullptr;
  if (!IsInAllocatorCall() && PyGILState_Check() == 0) return nullptr;
  thread_local std::string stack;
  stack = installed_allocator->FormatStack(block);
  return stack.c_str();
}

// PyTorch's callbacks free IPC blocks that importing processes have released.
void OnPressure(void* /*context*/, std::size_t /*bytes*/) {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
  installed_allocator->ReleaseNativeCache();
}

}  // namespace
}  // namespace millpond::torch

// Returns a millpond_status, or -2 if PyTorch's current allocator is already initialized.
// `out_of_memory_type` is torch.OutOfMemoryError, or null in a libtorch program.
extern "C" MILLPOND_EXPORT int millpond_torch_install(void* out_of_memory_type) {
  using millpond::torch::Allocator;
  namespace caching = millpond::torch::caching;
  if (millpond::torch::installed_allocator != nullptr) return MILLPOND_OK;
  if (caching::get()->initialized()) return -2;
  auto* allocator = millpond::torch::installed_allocator = new Allocator(*caching::get());
  caching::allocator = allocator;
  // As `millpond run` does: NCCL can hang if ranks register buffers that span different pages.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  c10::SetAllocator(c10::kCUDA, allocator, /*priority=*/UINT8_MAX);
  pthread_atfork(nullptr, nullptr, [] {
    Allocator::is_forked_child = millpond::torch::installed_allocator->initialized();
  });
  millpond::torch::InstallLibraryErrorHooks(out_of_memory_type, [] {
    return millpond::torch::installed_allocator->ListInitializedPools();
  });
  millpond_registration* permanent_registration = nullptr;
  if (const millpond_status status = millpond_register_stack_provider(
          millpond::torch::ProvideStack, nullptr, &permanent_registration)) {
    return status;
  }
  return millpond_on_any_pressure(millpond::torch::OnPressure, nullptr, &permanent_registration);
}

// These two require millpond_torch_install.
extern "C" MILLPOND_EXPORT void millpond_torch_set_native_pool_predicate(bool (*predicate)()) {
  millpond::torch::installed_allocator->SetNativePoolPredicate(predicate);
}

extern "C" MILLPOND_EXPORT void millpond_torch_use_native_by_default() {
  millpond::torch::installed_allocator->UseNativeByDefault();
}
