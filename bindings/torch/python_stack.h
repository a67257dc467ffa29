#pragma once

#include <memory>
#include <string>

namespace torch {
struct CapturedTraceback;
}

namespace millpond::torch {

// A thread's Python frames. PyTorch's own stacks include C++ frames, which take many seconds to
// symbolize. Both operations take the GIL.
class PythonStack {
 public:
  static PythonStack Capture();
  // One frame per line, innermost first. Empty if the stack is, or if it cannot be symbolized.
  std::string Format() const;

 private:
  std::shared_ptr<::torch::CapturedTraceback> traceback_;
};

}  // namespace millpond::torch
