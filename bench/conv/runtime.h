#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bench/replay/replay.h"
#include "millpond/millpond.h"

namespace millpond::bench {

// A minimal framework runtime: allocates tensors and workspaces, launches kernels, and records
// every allocation in a trace. With a baseline allocator, Millpond's planner still selects the
// convolution plans, and allocates their workspaces from that allocator.
class Runtime final : private WorkspaceSource {
 public:
  using Tensor = std::shared_ptr<const Block>;

  // If `should_check` is false, only cuDNN and cuBLAS kernels run.
  Runtime(Testbed& testbed, const Setup& setup, std::size_t stream_count,
          const ConvOptions& options, bool should_check);

  // The tensor is written immediately on `stream`, and freed on the same stream.
  Tensor AllocateTensor(std::size_t bytes, std::size_t stream);
  // Models any kernel other than a convolution or a matrix multiplication.
  void Read(const Tensor& tensor, std::size_t stream);
  void Convolve(ConvPass pass, const ConvShape& shape, const Tensor& input, const Tensor& filter,
                const Tensor& output, std::size_t stream);
  // c = a b, where a has `rows` rows and `inner` columns.
  void Multiply(const Tensor& a, const Tensor& b, const Tensor& c, int rows, int inner, int columns,
                std::size_t stream);
  void EndStep() { trace_builder_->Step(); }
  void Synchronize() { testbed_.Synchronize(); }

  const Allocator& allocator() const { return *allocator_; }
  ConvStatistics GetConvStatistics() const { return convolutions_.statistics(); }
  // Stops recording and returns the trace.
  Trace TakeTrace();

 private:
  void* Allocate(std::size_t bytes, Stream stream) override;
  void* TryAllocate(std::size_t bytes, Stream stream) override;
  void Free(void* pointer, std::size_t bytes, Stream stream) noexcept override;
  void* RecordAllocation(void* pointer, std::size_t bytes, Stream stream);

  Testbed& testbed_;
  bool should_check_;
  bool should_check_reads_;
  std::vector<CUstream> streams_;
  std::unique_ptr<Allocator> allocator_;
  std::optional<Pool> empty_pool_;
  Libraries libraries_;
  Convolutions convolutions_;
  std::optional<TraceBuilder> trace_builder_{std::in_place};
};

}  // namespace millpond::bench
