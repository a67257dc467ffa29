#include "bench/emulator/machine.h"

#include <algorithm>
#include <utility>

namespace millpond::emulator {
namespace {

std::unique_ptr<Machine> CreateInitialMachine() {
  Config config;
  std::unique_ptr<SharedDevice> shared = SharedDevice::Open(config);
  return std::make_unique<Machine>(config, std::move(shared));
}

// Never destroyed, because static destructors call the driver.
struct GlobalState {
  std::mutex mutex;
  std::condition_variable changed;
  std::unique_ptr<Machine> machine = CreateInitialMachine();
};
GlobalState& GetGlobalState() {
  static GlobalState& state = *new GlobalState;
  return state;
}

template <typename Body>
CUresult RunUncountedCall(const Body& body) {
  const bool was_counted = std::exchange(this_thread.is_counted, false);
  const CUresult result = RunDriverCall(body);
  this_thread.is_counted = was_counted;
  return result;
}

void ChargeLibraryMemory(CallScope& call, std::size_t bytes) {
  call.RequireAllowedDuringCapture("a library's internal allocation");
  call->memory.RequireFreeBytes(call.device(), bytes);
  call->memory.GetDevice(call.device()).usage.library_bytes += bytes;
}

class EmulatorImpl final : public Emulator {
 public:
  void Reset(const Config& config) override { CallScope().ResetMachine(config); }

  std::atomic<std::uint64_t>& clock() override { return clock_ticks; }

  CUresult Launch(CUstream stream, const Kernel& kernel) override {
    if (!are_checks_enabled) return CUDA_SUCCESS;
    return RunUncountedCall([&](CallScope& call) {
      if (call->streams.Find(stream, this_thread.device).device != this_thread.device) {
        call->violations.ReportAndThrow(
            ViolationKind::kIllegalCall, CUDA_ERROR_INVALID_HANDLE,
            "a kernel is launched on a stream outside the current context");
      }
      call.Launch(stream, kernel);
    });
  }

  const LibraryModel& GetLibraryModel() override { return CallScope()->config.libraries; }
  bool IsProgramMode() override { return CallScope()->config.runs_a_program; }
  bool ShouldFailLibraryCall() override {
    return are_checks_enabled && RunDriverCall([](CallScope& /*call*/) {}) != CUDA_SUCCESS;
  }

  void WriteByte(std::uintptr_t address, std::uint8_t value) override {
    CallScope()->memory.Write(address, std::as_bytes(std::span(&value, 1)));
  }
  std::uint8_t ReadByte(std::uintptr_t address) override {
    std::uint8_t value = 0;
    CallScope()->memory.Read(address, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  CUresult AllocateLibraryMemory(std::size_t bytes) override {
    return RunUncountedCall([&](CallScope& call) { ChargeLibraryMemory(call, bytes); });
  }
  void FreeLibraryMemory(std::size_t bytes) override {
    RunUncountedCall([&](CallScope& call) {
      call.SynchronizeDevice(call.device(), "destroying a library's handle");
      call->memory.GetDevice(call.device()).usage.library_bytes -= bytes;
    });
  }
  CUresult LoadConvolutionKernels() override {
    return RunUncountedCall([&](CallScope& call) {
      bool& is_loaded = call->memory.GetDevice(call.device()).has_convolution_kernels;
      if (!is_loaded) ChargeLibraryMemory(call, call->config.libraries.convolution_kernel_bytes);
      is_loaded = true;
    });
  }

  void SetSignal(std::uint64_t signal) override { CallScope()->scheduler.SetSignal(signal); }
  int CountWaiters() override { return CallScope()->waiter_count; }

  void BeginBlock(std::uintptr_t address, std::size_t bytes) override {
    if (are_checks_enabled) CallScope()->race_detector.BeginBlock(address, bytes);
  }
  void EndBlock(std::uintptr_t address, std::size_t bytes) override {
    if (are_checks_enabled) CallScope()->race_detector.EndBlock(address, bytes);
  }

  bool SetCounting(bool counts) override { return std::exchange(this_thread.is_counted, counts); }

  void FailCall(std::uint64_t nth, CUresult error, bool persists) override {
    CallScope call;
    call->failing_call_number = nth == 0 ? 0 : call->counts.calls + nth;
    call->injected_error = error;
    call->is_injected_error_persistent = persists;
  }
  void RaiseStickyError(int device, CUresult error) override {
    CallScope()->memory.GetDevice(device).sticky_error = error;
  }
  void SetOtherProcessBytes(int device, std::size_t bytes) override {
    CallScope()->memory.GetDevice(device).other_process_bytes = bytes;
  }
  void ShutDown() override { CallScope()->has_shut_down = true; }

  Counts ReadCounts() override { return CallScope()->counts; }

  Usage ReadUsage(int device) override {
    CallScope call;
    const EmulatedDevice& device_state = call->memory.GetDevice(device);
    Usage usage = device_state.usage;
    usage.reserved_bytes = call->memory.reserved_bytes();
    usage.peak_reserved_bytes = call->memory.peak_reserved_bytes();
    usage.pinned_bytes = call->memory.pinned_bytes();
    usage.events = call->streams.event_count();
    usage.has_context = device_state.context_reference_count > 0;
    return usage;
  }

  std::optional<std::size_t> ReadProcessBytes(int device) override {
    CallScope call;
    if (!call->config.reports_processes) return std::nullopt;
    return call->memory.GetProcessBytes(device);
  }
  Deployment GetDeployment() override { return CallScope()->config.deployment; }
  std::vector<ProcessUsage> ListOtherProcesses(int device) override {
    return CallScope()->memory.ListOtherProcesses(device);
  }

  std::uint64_t CountViolations() override { return CallScope()->violations.count(); }
  std::vector<Violation> TakeViolations() override {
    return CallScope()->violations.TakeViolations();
  }
};

}  // namespace

CallScope::CallScope() : lock_(GetGlobalState().mutex), machine_(GetGlobalState().machine) {}

// NOLINTNEXTLINE(bugprone-exception-escape): it publishes only devices that exist.
CallScope::~CallScope() {
  machine_->memory.PublishUsage();
  if (machine_->waiter_count > 0) GetGlobalState().changed.notify_all();
}

void CallScope::ResetMachine(const Config& config) {
  const std::unique_ptr<Machine> previous =
      std::exchange(machine_, std::make_unique<Machine>(config));
  machine_->streams.InheritEvents(previous->streams, previous->config.events_survive_reset);
  machine_->violations.DisableLogging();
  are_checks_enabled = config.checks;
  unchecked_lag = config.lag;
  this_thread = {};
}

void CallScope::BeginCall() {
  Machine& machine = *machine_;
  if (machine.has_shut_down) {
    machine.violations.ReportAndThrow(ViolationKind::kIllegalCall, CUDA_ERROR_DEINITIALIZED,
                                      "the driver is called after it has shut down");
  }
  if (!this_thread.is_counted) return;
  const std::uint64_t call_number = ++machine.counts.calls;
  Require(machine.failing_call_number == 0 || call_number < machine.failing_call_number ||
              (call_number > machine.failing_call_number && !machine.is_injected_error_persistent),
          machine.injected_error);
}

void CallScope::RequireUsableContext(int device) {
  const EmulatedDevice& device_state = machine_->memory.GetDevice(device);
  Require(device_state.context_reference_count > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  Require(device_state.sticky_error == CUDA_SUCCESS, device_state.sticky_error);
}

int CallScope::device() {
  Require(this_thread.device >= 0, CUDA_ERROR_INVALID_CONTEXT);
  RequireUsableContext(this_thread.device);
  return this_thread.device;
}

const GreenContext& CallScope::GetGreenContext(int number) {
  const auto found = machine_->green_contexts.find(number);
  Require(found != machine_->green_contexts.end(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return found->second;
}

Stream& CallScope::stream(CUstream handle) {
  if (this_thread.green_context != 0) {
    Require(handle != CU_STREAM_PER_THREAD, CUDA_ERROR_INVALID_HANDLE);
    if (handle == nullptr || handle == CU_STREAM_LEGACY)
      handle = GetGreenContext(this_thread.green_context).default_stream;
  }
  Stream& found = machine_->streams.Find(handle, this_thread.device);
  if (found.green_context != 0) GetGreenContext(found.green_context);
  RequireUsableContext(found.device);
  return found;
}

Event& CallScope::event(CUevent handle) {
  Event& found = machine_->streams.Find(handle);
  RequireUsableContext(found.device);
  return found;
}

void CallScope::Launch(CUstream handle, const Kernel& kernel) {
  machine_->streams.Launch(stream(handle), kernel);
  if (!machine_->config.runs_a_program) return;
  ++clock_ticks;
  if (!kernel.is_copy) machine_->memory.DiscardContents();
}

bool CallScope::QuerySyncPoint(const SyncPoint& sync_point) {
  if (machine_->config.runs_a_program) ++clock_ticks;
  return machine_->scheduler.Poll(sync_point);
}

void CallScope::IncrementCounter(std::uint64_t Counts::*counter, double microseconds) {
  if (!this_thread.is_counted) return;
  ++(machine_->counts.*counter);
  machine_->counts.modelled_microseconds += microseconds;
}

void CallScope::RequireAllowedDuringCapture(const char* name) {
  machine_->streams.RequireAllowedDuringCapture(this_thread.capture_mode, name);
}

void CallScope::WaitForSyncPoints(std::span<const SyncPoint> sync_points) {
  Machine& machine = *machine_;
  if (!are_checks_enabled) clock_ticks += machine.config.lag;
  const auto are_complete = [&] {
    return std::ranges::all_of(sync_points, [&](const SyncPoint& sync_point) {
      return machine.scheduler.CompleteAndPoll(sync_point);
    });
  };
  ++machine.waiter_count;
  // Polls, because other processes cannot notify the condition variable.
  const auto deadline = std::chrono::steady_clock::now() + machine.config.deadlock_timeout;
  bool is_complete = are_complete();
  while (!is_complete && std::chrono::steady_clock::now() < deadline) {
    is_complete =
        GetGlobalState().changed.wait_for(lock_, std::chrono::milliseconds(1), are_complete);
  }
  --machine.waiter_count;
  if (!is_complete) {
    machine.violations.ReportAndThrow(
        ViolationKind::kDeadlock, CUDA_ERROR_LAUNCH_TIMEOUT,
        "deadlock: the host waits for work whose dependency is never launched");
  }
}

void CallScope::SynchronizeDevice(int device, const char* name) {
  WaitForSyncPoints(machine_->streams.GetDeviceSyncPoints(device, name));
}

}  // namespace millpond::emulator

millpond::emulator::Emulator* MillpondEmulator() {
  static millpond::emulator::EmulatorImpl emulator;
  return &emulator;
}

// Cache hits on an attached stream make no driver call, so Millpond reports its attachments here. A
// null `stream` detaches all streams of `pool`.
extern "C" void MillpondEmulatorSetAttached(const void* pool, CUstream stream, bool is_attached) {
  millpond::emulator::CallScope call;
  if (stream == nullptr) return call->streams.DetachAll(pool);
  call->streams.SetAttached(pool, stream, is_attached);
}
