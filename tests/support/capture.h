#pragma once

#include "bench/testbed/driver.h"

namespace millpond::test {

// Captures the work on a stream until End(), and then owns the executable graph.
class Capture {
 public:
  explicit Capture(CUstream stream) : stream_(stream) {
    MILLPOND_CUDA(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() {
    if (executable_ != nullptr) bench::Driver().GraphExecDestroy(executable_);
  }

  // Throws if the capture was invalidated.
  void End() {
    CUgraph graph = nullptr;
    MILLPOND_CUDA(StreamEndCapture, stream_, &graph);
    MILLPOND_CUDA(GraphInstantiateWithFlags, &executable_, graph, 0);
    MILLPOND_CUDA(GraphDestroy, graph);
  }
  void Launch(CUstream stream = nullptr) {
    MILLPOND_CUDA(GraphLaunch, executable_, stream != nullptr ? stream : stream_);
  }

 private:
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

}  // namespace millpond::test
