#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <type_traits>

#include "bench/emulator/prices.h"
#include "bench/emulator/streams.h"

namespace millpond::emulator {

// The device clock, and copies of Config::lag and Config::checks for calls that skip the lock.
inline std::atomic<std::uint64_t> clock_ticks = 0;
inline std::atomic<std::uint64_t> unchecked_lag = 0;
inline std::atomic<bool> are_checks_enabled = true;

// The driver's thread-local state.
struct ThreadState {
  int device = -1;        // The current context's device, or -1.
  int green_context = 0;  // The number of the current green context, or 0.
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool is_counted = true;
};
inline thread_local ThreadState this_thread;

// A context's handle is its device ordinal plus one, with the number of a green context in the
// upper bits. Null means no context.
inline constexpr int kGreenContextShift = 16;
inline CUcontext GetContextHandle(int device, int green_context = 0) {
  return reinterpret_cast<CUcontext>((std::intptr_t{green_context} << kGreenContextShift) + device +
                                     1);
}
inline int GetContextDevice(CUcontext context) {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(context) % (1 << kGreenContextShift) - 1);
}
inline int GetGreenContextNumber(CUcontext context) {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(context) >> kGreenContextShift);
}

struct GreenContext {
  int device = 0;
  CUstream default_stream = nullptr;
};

struct MemoryPool {
  int device = 0;
  std::map<CUmemPool_attribute, cuuint64_t> attributes;
};

// All emulator state, guarded by one global mutex.
struct Machine {
  explicit Machine(const Config& settings, std::unique_ptr<SharedDevice> shared = nullptr)
      : config(settings),
        violations(shared != nullptr ? &shared->violation_count() : nullptr),
        memory(config, violations, std::move(shared)) {}

  Config config;
  ViolationLog violations;
  Scheduler scheduler{config, clock_ticks};
  Memory memory;
  RaceDetector race_detector{memory, scheduler, violations};
  Streams streams{scheduler, race_detector, violations};
  std::map<const void*, std::shared_ptr<Graph>> graphs;  // Includes executable graphs.
  std::map<const void*, std::vector<std::shared_ptr<void>>> user_objects;
  std::map<CUmemoryPool, std::shared_ptr<MemoryPool>> pools;

  std::map<int, GreenContext> green_contexts;  // By number.
  int last_green_context = 0;

  Counts counts;
  std::uint64_t failing_call_number = 0;
  CUresult injected_error = CUDA_SUCCESS;
  bool is_injected_error_persistent = false;
  bool has_shut_down = false;
  int waiter_count = 0;
};

// Locks the Machine for the duration of one API call.
class CallScope {
 public:
  CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

  Machine* operator->() { return machine_.get(); }
  void ResetMachine(const Config& config);

  // Counts the call, and throws DriverError if FailCall selected it or the driver has shut down.
  void BeginCall();
  // Returns the current context's device. Throws DriverError if there is no current context, or if
  // it is destroyed or has a sticky error.
  int device();
  // Throws CUDA_ERROR_CONTEXT_IS_DESTROYED if there is no such green context.
  const GreenContext& GetGreenContext(int number);
  Stream& stream(CUstream handle);
  Event& event(CUevent handle);

  void Launch(CUstream handle, const Kernel& kernel);
  // Returns whether `sync_point` has completed.
  bool QuerySyncPoint(const SyncPoint& sync_point);

  void IncrementCounter(std::uint64_t Counts::*counter, double microseconds = 0);
  void RequireAllowedDuringCapture(const char* name);
  // Blocks until `sync_points` complete. Releases the lock while it waits, so that other threads
  // can launch the work that they depend on.
  void WaitForSyncPoints(std::span<const SyncPoint> sync_points);
  void SynchronizeDevice(int device, const char* name);

 private:
  void RequireUsableContext(int device);

  std::unique_lock<std::mutex> lock_;
  std::unique_ptr<Machine>& machine_;
};

// Counts one memory call, and prices it by the handles that it acted on. A call that fails before
// it acts on any has the price of the smallest.
class MemoryCall {
 public:
  MemoryCall(CallScope& call, double Prices::*price) : call_(call), price_(price) {}
  MemoryCall(const MemoryCall&) = delete;
  MemoryCall& operator=(const MemoryCall&) = delete;
  ~MemoryCall() {
    call_.IncrementCounter(&Counts::memory_calls, microseconds_ > 0
                                                      ? microseconds_
                                                      : GetPrice(kGranularity, /*is_host=*/false));
  }

  void AddHandle(const PhysicalAllocation& physical) {
    microseconds_ += GetPrice(physical.size, physical.device == kHost);
  }

 private:
  double GetPrice(std::size_t bytes, bool is_host) {
    return GetPrices(call_->config.prices, bytes, is_host).*price_;
  }

  CallScope& call_;
  double Prices::*price_;
  double microseconds_ = 0;
};

// Runs `body` with the Machine locked, and converts DriverError to its CUresult. `body` takes a
// CallScope and returns void or CUresult.
template <typename Body>
CUresult RunDriverCall(const Body& body) {
  CallScope call;
  try {
    call.BeginCall();
    if constexpr (std::is_void_v<decltype(body(call))>) {
      body(call);
      return CUDA_SUCCESS;
    } else {
      return body(call);
    }
  } catch (const DriverError& error) {
    return error.result;
  }
}

}  // namespace millpond::emulator
