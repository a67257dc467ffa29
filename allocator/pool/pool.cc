// The public class: it manages lifetimes, and forwards each call to PoolImpl or a component.
#include "millpond/pool.h"

#include <atomic>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/diagnostics/failure_snapshot.h"
#include "allocator/ipc/exports.h"
#include "allocator/memory/process_quota.h"
#include "allocator/pool/pool_impl.h"
#include "allocator/pool/pool_registry.h"
#include "allocator/pool/reclaimer.h"

namespace millpond {
namespace {

using internal::OptionState;
using internal::PoolImpl;
using internal::TraceRecorder;

// Runs `undo` when the registration ends, if the pool still exists and CUDA is usable.
template <typename Undo>
Registration MakeRegistration(const std::shared_ptr<PoolImpl>& impl, const Undo& undo) {
  return Registration([weak_impl = std::weak_ptr(impl), undo] {
    if (!internal::IsCudaUsable()) return;
    if (const std::shared_ptr<PoolImpl> pool = weak_impl.lock()) undo(*pool);
  });
}

Registration AnnounceCaptureTo(const std::shared_ptr<PoolImpl>& impl, Stream stream,
                               const std::shared_ptr<internal::GraphPoolState>& graph_pool) {
  internal::RequireUsableCuda();
  internal::StreamState* state = &impl->cache().BeginCapture(stream.handle(), graph_pool);
  return MakeRegistration(impl, [state](PoolImpl& pool) { pool.cache().EndCapture(*state); });
}

// The device keeps the pool, and retries closing it whenever a request runs out of memory.
void CloseAfterGraphs(const std::shared_ptr<PoolImpl>& impl) {
  struct DeferredClose {
    internal::Mutex mutex;
    std::shared_ptr<PoolImpl> impl ABSL_GUARDED_BY(mutex);
    std::uint64_t id ABSL_GUARDED_BY(mutex) = 0;
  };
  const auto deferred = std::make_shared<DeferredClose>();
  auto& releasers = impl->device().idle_resource_releasers();
  const internal::MutexLock lock(deferred->mutex);
  deferred->impl = impl;
  deferred->id = releasers.Add([deferred, &releasers](bool* has_released) {
    if (!deferred->mutex.try_lock()) return;
    if (deferred->impl != nullptr && deferred->impl->Close()) {
      deferred->impl.reset();
      *has_released = true;
      releasers.Remove(deferred->id);
    }
    deferred->mutex.unlock();
  });
}

// Delivers the events of an operation to observers, also if it throws.
auto BeginOperation(PoolImpl& impl) {
  internal::RequireUsableCuda();
  return impl.events().DeliverOnExit();
}

void StartRecording(PoolImpl& impl, const std::shared_ptr<TraceRecorder>& recorder) {
  impl.cache().StartRecording(recorder);
  recorder->Flush();
}

template <typename Function>
void RequireFunction(const Function& function) {
  internal::RequireUsableCuda();
  if (!function) throw Error(ErrorCode::kInvalidArgument, "The callback is empty.");
}

}  // namespace

Registration OnPressure(PressureCallback callback) {
  RequireFunction(callback);
  const auto id = internal::GetProcessWideCallbacks().Add(std::move(callback));
  return Registration([id] {
    if (internal::IsCudaUsable()) internal::GetProcessWideCallbacks().Remove(id);
  });
}

void DeclareAllCapturesAnnounced() { internal::AreAllCapturesAnnounced() = true; }

Device Device::Current() {
  internal::RequireUsableCuda();
  CUdevice device = 0;
  internal::CheckUnless(CUDA_ERROR_INVALID_CONTEXT, internal::Cuda().CtxGetDevice(&device),
                        "cuCtxGetDevice");
  return Device(device);
}

Registration RegisterStackProvider(StackProvider provider) {
  RequireFunction(provider);
  const auto id = internal::GetStackProviders().Add(
      [provider = std::move(provider)](auto* query) { query->stack = provider(query->block); });
  return Registration([id] {
    if (internal::IsCudaUsable()) internal::GetStackProviders().Remove(id);
  });
}

GraphPool::GraphPool() : state_(std::make_shared<internal::GraphPoolState>()) {}

Pool::Pool(Device device, const Options& options) : Pool(device, Memory::kDevice, options) {}

Pool::Pool(Device device, Memory memory, const Options& options) {
  options.Validate();
  internal::RequireUsableCuda();
  if (memory == Memory::kDevice) internal::ReloadProcessQuota();
  impl_ = std::make_shared<PoolImpl>(device, memory);
  impl_->device().AddPool({impl_, &impl_->memory()});
  absl::Cleanup close_on_failure = [this] { impl_->Close(); };
  if (memory == Memory::kDevice) {
    if (const auto recorder = TraceRecorder::GetProcessRecorder(device))
      StartRecording(*impl_, recorder);
  }
  impl_->UpdateOptions([&](OptionState& state) { state.Replace(options); });
  impl_->endpoint().TryOpen();
  internal::RegisterPool(*this, memory);
  std::move(close_on_failure).Cancel();
}

Pool::~Pool() {
  internal::UnregisterPool(*this);
  if (internal::IsCudaUsable()) {
    if (const auto recorder = TraceRecorder::FindProcessRecorder(device())) {
      recorder->RecordFrees(snapshot().blocks);
    }
    if (!impl_->Close()) CloseAfterGraphs(impl_);
  } else {
    // Leaked on purpose: in a forked child its locks may be held forever.
    static std::atomic<void*> leaked_pools = nullptr;
    leaked_pools = new (std::nothrow) std::pair(std::move(impl_), leaked_pools.load());
  }
}

void* Pool::Allocate(std::size_t bytes, Stream stream) {
  return impl_->Allocate(bytes, stream.handle(), /*is_optional=*/false);
}

void* Pool::Allocate(std::size_t bytes, Stream stream, Client client) {
  return impl_->Allocate(bytes, stream.handle(), /*is_optional=*/false, client);
}

void* Pool::AllocateForAnyStream(std::size_t bytes, Client client) {
  return impl_->Allocate(
      {.bytes = bytes, .stream = CU_STREAM_LEGACY, .client = client, .is_for_any_stream = true});
}

void Pool::FreeAfterDevice(void* pointer) {
  impl_->FreeAfterDevice(pointer, /*records_context_event=*/true);
}

bool Pool::AwaitDevice() {
  internal::RequireUsableCuda();
  const internal::DriverScope scope(impl_->device().context());
  return impl_->cache().SynchronizeContext(/*is_forced=*/true);
}

void Pool::PrepareForReset() {
  const auto deliver_events = BeginOperation(*impl_);
  impl_->PrepareForReset();
}

void* Pool::TryAllocate(std::size_t bytes, Stream stream) {
  return impl_->Allocate(bytes, stream.handle(), /*is_optional=*/true);
}

void* Pool::AllocateShareable(std::size_t bytes, Stream stream, Sharing sharing) {
  return impl_->AllocateShareable(bytes, stream.handle(), sharing);
}

void Pool::Free(void* pointer, Stream stream) { impl_->Free(pointer, stream.handle()); }

void Pool::FreeWithDeviceFallback(void* pointer, Stream stream) {
  try {
    impl_->Free(pointer, stream.handle());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDriver || !impl_->cache().DoesContextCoverAllUses()) throw;
    impl_->FreeAfterDevice(pointer, /*records_context_event=*/false);
  }
}

void Pool::AllocateAt(void* pointer, std::size_t bytes, Stream stream) {
  impl_->Allocate({.bytes = bytes, .stream = stream.handle(), .address = pointer});
}

void Pool::Bind(void* pointer, Stream stream) {
  if (pointer != nullptr && internal::IsCudaUsable()) impl_->cache().Bind(pointer, stream.handle());
}

void Pool::Free(void* pointer) { impl_->FreeBound(pointer); }

void Pool::RecordUse(void* pointer, Stream stream) {
  if (pointer == nullptr || !internal::IsCudaUsable()) return;
  const auto deliver_events = impl_->events().DeliverOnExit();
  impl_->cache().RecordUse(pointer, stream.handle());
}

Registration Pool::Attach(Stream stream) {
  internal::RequireUsableCuda();
  internal::StreamState* state = &impl_->cache().Attach(stream.handle());
  return MakeRegistration(impl_, [state](PoolImpl& pool) { pool.cache().Detach(*state); });
}

Registration Pool::AnnounceCapture(Stream stream) {
  return AnnounceCaptureTo(impl_, stream, nullptr);
}

Registration Pool::AnnounceCapture(Stream stream, const GraphPool& shared) {
  return AnnounceCaptureTo(impl_, stream, shared.state_);
}

void Pool::EnablePeerAccess(Device peer) {
  internal::RequireUsableCuda();
  impl_->EnablePeerAccess(peer);
}

std::string Pool::Export(void* pointer) {
  return internal::ExportBlock(impl_->endpoint(), pointer);
}

std::shared_ptr<void> Pool::Import(std::string_view ticket) {
  return internal::ImportBlock({impl_, &impl_->memory()}, ticket, /*should_synchronize=*/true);
}

std::shared_ptr<void> Pool::ImportUnsynchronized(std::string_view ticket) {
  return internal::ImportBlock({impl_, &impl_->memory()}, ticket, /*should_synchronize=*/false);
}

std::size_t Pool::Trim(std::size_t keep_bytes) {
  const auto deliver_events = BeginOperation(*impl_);
  return impl_->Trim(keep_bytes, /*should_synchronize=*/false);
}

std::size_t Pool::EmptyCache() {
  const auto deliver_events = BeginOperation(*impl_);
  return impl_->Trim(0, /*should_synchronize=*/true);
}

Registration Pool::TagAllocations(std::string_view tag) {
  internal::RequireUsableCuda();
  const std::uint64_t id = impl_->cache().BeginTagScope(tag);
  return MakeRegistration(impl_, [id](PoolImpl& pool) { pool.cache().EndTagScope(id); });
}

SuspendResult Pool::Suspend(const SuspendOptions& options) {
  const auto deliver_events = BeginOperation(*impl_);
  return impl_->suspender().Suspend(options);
}

void Pool::Resume(const ResumeOptions& options) {
  const auto deliver_events = BeginOperation(*impl_);
  impl_->suspender().Resume(options, impl_->CreateReclaimer());
}

void Pool::MakeRoom(std::size_t bytes) {
  const auto deliver_events = BeginOperation(*impl_);
  impl_->MakeRoom(bytes);
}

void Pool::ReplaceOptions(const Options& options) {
  const auto deliver_events = BeginOperation(*impl_);
  impl_->UpdateOptions([&](OptionState& state) { state.Replace(options); });
}

void Pool::UpdateOptions(std::string_view text) {
  UpdateOptions([&](const Options&) { return std::string(text); });
}

void Pool::UpdateOptions(const std::function<std::string(const Options&)>& get_text) {
  RequireFunction(get_text);
  const auto deliver_events = BeginOperation(*impl_);
  impl_->UpdateOptions([&](OptionState& state) { state.Update(get_text(state.options())); });
}

void Pool::AllowUnrecordedUsesByDefault() {
  const auto deliver_events = BeginOperation(*impl_);
  impl_->UpdateOptions([](OptionState& state) { state.AllowUnrecordedUsesByDefault(); });
}

Registration Pool::OnPressure(PressureCallback callback) {
  RequireFunction(callback);
  const auto id = impl_->pressure_callbacks().Add(std::move(callback));
  return MakeRegistration(impl_, [id](PoolImpl& pool) { pool.pressure_callbacks().Remove(id); });
}

Registration Pool::Observe(Observer observer) {
  return Observe(std::move(observer), Detail::kEveryCall);
}

Registration Pool::Observe(Observer observer, Detail detail) {
  RequireFunction(observer);
  const auto id = impl_->events().Add(std::move(observer), detail);
  impl_->cache().UpdateFastPath();
  return MakeRegistration(impl_, [id, detail](PoolImpl& pool) {
    pool.events().Remove(id, detail);
    pool.cache().UpdateFastPath();
  });
}

Registration Pool::Record(const std::filesystem::path& path) {
  internal::RequireUsableCuda();
  const auto recorder =
      std::make_shared<TraceRecorder>(path, TraceRecorder::Naming::kExact, device().ordinal());
  StartRecording(*impl_, recorder);
  return MakeRegistration(impl_, [recorder](PoolImpl& pool) {
    pool.events().Remove(recorder);
    pool.cache().UpdateFastPath();
    recorder->Flush();
  });
}

AvailableMemory Pool::ReadAvailableMemory() {
  internal::RequireUsableCuda();
  return impl_->memory().ReadAvailableMemory();
}

std::size_t Pool::ReadObtainableBytes() {
  const AvailableMemory memory = ReadAvailableMemory();
  return memory.growth_bytes - memory.headroom_bytes + memory.free_page_bytes;
}

Device Pool::device() const { return impl_->device().device(); }

Options Pool::options() const {
  internal::RequireNotForkedChild();
  return impl_->memory().GetOptions();
}

Statistics Pool::statistics() const {
  internal::RequireNotForkedChild();
  return impl_->memory().GetStatistics();
}

Snapshot Pool::snapshot() const {
  internal::RequireNotForkedChild();
  return impl_->memory().GetSnapshot();
}

std::vector<ClientUsage> Pool::clients() const {
  internal::RequireNotForkedChild();
  return impl_->cache().ListClients();
}

std::optional<BlockInfo> Pool::Find(const void* pointer) const {
  internal::RequireNotForkedChild();
  return impl_->cache().FindBlock(pointer);
}

void Pool::ResetPeaks() {
  internal::RequireNotForkedChild();
  impl_->cache().ResetPeaks();
}

}  // namespace millpond
