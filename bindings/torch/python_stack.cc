#include "python_stack.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include "python_api.h"

namespace millpond::torch {

PythonStack PythonStack::Capture() {
  PythonStack stack;
  stack.traceback_ =
      ::torch::CapturedTraceback::gather(/*python=*/true, /*script=*/false, /*cpp=*/false);
  return stack;
}

std::string PythonStack::Format() const {
  if (traceback_ == nullptr || !IsPythonLoaded()) return "";
  const int gil_state = PyGILState_Ensure();
  const auto release_gil = c10::make_scope_exit([&] { PyGILState_Release(gil_state); });
  try {
    const ::torch::SymbolizedTracebacks symbolized = ::torch::symbolize({traceback_.get()});
    std::string text;
    for (const std::uint64_t index : symbolized.tracebacks.at(0)) {
      const auto& frame = symbolized.all_frames.at(index);
      text += c10::str(text.empty() ? "" : "\n", frame.funcname, " (", frame.filename, ":",
                       frame.lineno, ")");
    }
    return text;
  } catch (const std::exception&) {
    return "";
  }
}

}  // namespace millpond::torch
