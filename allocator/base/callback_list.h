#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "allocator/base/mutex.h"

namespace millpond::internal {

// Functions that are called with no lock held. Thread-safe, and usable from within a callback.
template <typename Function>
class CallbackList {
 public:
  using Id = std::uint64_t;

  Id Add(Function function) {
    const MutexLock lock(mutex_);
    entries_[++latest_id_] = std::make_shared<Entry>(Entry{std::move(function), {}});
    return latest_id_;
  }

  bool empty() {
    const MutexLock lock(mutex_);
    return entries_.empty();
  }

  // Returns once no other thread is in the function, so that what it captured may be destroyed.
  void Remove(Id id) {
    std::shared_ptr<Entry> entry;  // Destroyed after the lock is released.
    const MutexLock lock(mutex_);
    entry = std::move(entries_.extract(id).mapped());
    returned_.wait(mutex_, [&] {
      return std::ranges::all_of(entry->callers,
                                 [](auto caller) { return caller == std::this_thread::get_id(); });
    });
  }

  // Calls the first function after `cursor`, which starts at 0. False if there is none.
  template <typename Argument>
  bool CallNext(Id& cursor, const Argument& argument) {
    std::shared_ptr<Entry> entry;
    {
      const MutexLock lock(mutex_);
      const auto next = entries_.upper_bound(cursor);
      if (next == entries_.end()) return false;
      cursor = next->first;
      entry = next->second;
      entry->callers.push_back(std::this_thread::get_id());
    }
    const absl::Cleanup remove_caller = [&] {
      const MutexLock lock(mutex_);
      entry->callers.erase(std::ranges::find(entry->callers, std::this_thread::get_id()));
      returned_.notify_all();
    };
    entry->function(argument);
    return true;
  }

 private:
  struct Entry {
    Function function;
    std::vector<std::thread::id> callers;
  };

  Mutex mutex_;
  std::condition_variable_any returned_;
  std::map<Id, std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
  Id latest_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace millpond::internal
