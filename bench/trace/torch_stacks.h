#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "bench/trace/pickle.h"
#include "bench/trace/trace.h"

namespace millpond::bench {

// Formats and interns the stack traces of a PyTorch snapshot: one frame per line, innermost first,
// and only Python frames if there are any. Each frame is formatted once and cached.
class TorchStacks {
 public:
  TorchStacks(Pickle& pickle, TraceBuilder& builder) : pickle_(pickle), builder_(builder) {}

  std::uint32_t InternName(Pickle::Value frames);

 private:
  struct Frame {
    std::uint32_t name = 0;
    bool is_python = false;
  };

  Frame ReadFrame(Pickle::Value frame);

  Pickle& pickle_;
  TraceBuilder& builder_;
  absl::flat_hash_map<std::int64_t, Frame> frames_;  // Keyed by the index of the frame's dict.
  absl::flat_hash_map<std::int64_t, std::uint32_t> names_by_list_;
};

}  // namespace millpond::bench
