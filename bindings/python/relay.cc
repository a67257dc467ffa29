// Runs Python's pressure callbacks on a separate thread, and waits for them with a timeout. Calling
// them directly could deadlock: the allocating thread may hold a lock that the GIL's owner needs.
#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "millpond/c_api.h"

// Initialized by _pressure.py.
struct Relay {
  void (*callback)(std::size_t bytes);
  int (*holds_gil)();
  void* (*release_gil)();
  void (*acquire_gil)(void* thread_state);
  double timeout_seconds;
};

namespace {

thread_local bool is_callback_thread = false;

// Concurrent requests share one call, so that a blocked callback does not accumulate threads.
std::shared_future<void> StartCallback(const Relay& relay, std::size_t bytes) {
  static auto& mutex = *new std::mutex;
  static auto& current_call = *new std::shared_future<void>;
  const std::lock_guard lock(mutex);
  if (!current_call.valid() ||
      current_call.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    std::packaged_task task([callback = relay.callback, bytes] {
      is_callback_thread = true;
      callback(bytes);
    });
    current_call = task.get_future();
    std::thread(std::move(task)).detach();
  }
  return current_call;
}

}  // namespace

extern "C" MILLPOND_EXPORT void millpond_relay(void* context, std::size_t bytes) {
  if (is_callback_thread) return;
  const Relay& relay = *static_cast<const Relay*>(context);
  const std::shared_future<void> completion = StartCallback(relay, bytes);
  void* thread_state = relay.holds_gil() != 0 ? relay.release_gil() : nullptr;
  completion.wait_for(std::chrono::duration<double>(relay.timeout_seconds));
  if (thread_state != nullptr) relay.acquire_gil(thread_state);
}
