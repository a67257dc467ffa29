#pragma once

#include <functional>
#include <utility>

namespace millpond {

/// RAII handle of an attachment, capture announcement, callback or recording, which ends when the
/// handle is reset or destroyed. It may outlive its pool.
class [[nodiscard]] Registration {
 public:
  Registration() = default;
  explicit Registration(std::function<void()> unregister) : unregister_(std::move(unregister)) {}
  Registration(Registration&& other) noexcept
      : unregister_(std::exchange(other.unregister_, nullptr)) {}
  Registration& operator=(Registration other) noexcept {
    unregister_.swap(other.unregister_);
    return *this;
  }
  ~Registration() { Reset(); }

  void Reset() noexcept {
    if (unregister_) std::exchange(unregister_, nullptr)();
  }

 private:
  std::function<void()> unregister_;
};

}  // namespace millpond
