// The part of Python's C API that the layer uses, so that compiling it needs no Python headers.
// The symbols are weak, and null in a libtorch program without Python.
#pragma once

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] extern void* PyExc_RuntimeError;
[[gnu::weak]] void PyErr_SetString(void* type, const char* message);
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void* thread_state);
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int state);
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

namespace millpond::torch {

inline bool IsPythonLoaded() { return &PyGILState_Check != nullptr; }

}  // namespace millpond::torch
