#include "allocator/platform/background_thread.h"

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "allocator/base/callback_list.h"
#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

constexpr std::chrono::milliseconds kTaskInterval{100};
constexpr std::chrono::seconds kTaskExitTimeout{2};

class BackgroundThread {
 public:
  using Task = std::function<void(double)>;

  static BackgroundThread& Get() {
    static BackgroundThread& thread = *new BackgroundThread;
    return thread;
  }

  Registration AddTask(Task task) {
    const MutexLock lock(start_mutex_);
    if (!is_running_) StartBackgroundThread([this] { RunTasks(); });
    is_running_ = true;
    return Registration([this, id = tasks_.Add(std::move(task))] { tasks_.Remove(id); });
  }

 private:
  // This exit handler is registered after the driver's, so it runs before the driver shuts down.
  BackgroundThread() {
    std::atexit([] {
      if (IsCudaUsable()) static_cast<void>(Get().task_mutex_.try_lock_for(kTaskExitTimeout));
    });
  }

  void RunTasks() {
    while (true) {
      std::this_thread::sleep_for(kTaskInterval);
      if (const MutexLock lock(start_mutex_); tasks_.empty()) {
        is_running_ = false;
        return;
      }
      const std::lock_guard lock(task_mutex_);
      const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
      for (std::uint64_t cursor = 0; IsCudaUsable() && tasks_.CallNext(cursor, now.count());) {
      }
    }
  }

  Mutex start_mutex_;
  bool is_running_ ABSL_GUARDED_BY(start_mutex_) = false;
  std::timed_mutex task_mutex_;  // Guards no data: the exit handler takes it to stop the tasks.
  CallbackList<Task> tasks_;
};

}  // namespace

Registration RunPeriodically(std::function<void(double)> task) {
  return BackgroundThread::Get().AddTask(std::move(task));
}

}  // namespace millpond::internal
