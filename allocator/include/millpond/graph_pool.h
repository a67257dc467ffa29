#pragma once

#include <memory>

#include "millpond/export.h"

namespace millpond {
namespace internal {
struct GraphPoolState;
}

/// Shares memory between CUDA graphs: pass it to Pool::AnnounceCapture, and a block freed during
/// one capture can be reused by the next. The graphs must not run concurrently, and a graph's
/// outputs must be consumed before an earlier-captured graph is launched. The memory returns to the
/// pool once all of the graphs are destroyed. Copies refer to the same graph pool.
class MILLPOND_EXPORT GraphPool {
 public:
  GraphPool();

 private:
  friend class Pool;
  std::shared_ptr<internal::GraphPoolState> state_;
};

}  // namespace millpond
